"""Compares the KL of woq's GGUFs with that of `llama-quantize --imatrix`'s files of the same size.

Both calibrate on the first 64 windows of 512 tokens of wiki.valid.raw. `llama-perplexity` measures the KL on novels:
LAMBADA's last 1,000 passages. WOQ_DATA_DIR must hold both data sets, and llama.cpp's programs must be on PATH. Files
that are already in FOLDER are reused.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from measure import WOQ, measure, novels
from plots import size_plot

MODELS = {"SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
MIXES = ("Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K")
THREADS = ("-t", os.cpu_count())

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("llama_cpp", type=Path, help="its source, for the converter")
parser.add_argument("--model", choices=MODELS, action="append")
parser.add_argument("--mix", choices=MIXES, action="append")
parser.add_argument("--method", default="gptq")
parser.add_argument("--plot", type=Path, help="an SVG file to write")
arguments = parser.parse_args()
data, judged_text = Path(os.environ["WOQ_DATA_DIR"]), arguments.folder / "novels.txt"
calibration = data / "wiki.valid.raw"
judge = ("llama-perplexity", "-f", judged_text, "-c", 512, "--chunks", 12, *THREADS)


def made(path: Path, *command: object) -> Path:
    if not path.exists():
        measure(*command)
    return path


def float_model(name: str, folder: Path) -> Path:
    """Returns the model's F32 GGUF. The converter rejects GPT-2's published file, so transformers resaves it first."""
    if not (folder / "float").exists():
        import transformers

        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            kind.from_pretrained(MODELS[name]).save_pretrained(folder / "float")
    converter, path = arguments.llama_cpp / "convert_hf_to_gguf.py", folder / "F32.gguf"
    return made(path, sys.executable, converter, folder / "float", "--outtype=f32", "--outfile", path)


def judged(path: Path, logits: Path) -> tuple[int, float]:
    """Returns a GGUF's size in bytes, and its KL from the float model's saved logits."""
    if not (log := path.with_suffix(".log")).exists():
        command = map(str, (*judge, "-m", path, "--kl-divergence-base", logits, "--kl-divergence"))
        log.write_bytes(subprocess.check_output(list(command), stderr=subprocess.STDOUT))
    found = re.search(r"Mean +KLD: +([\d.]+)", log.read_text("utf-8", "replace"))
    return path.stat().st_size, float(found[1]) if found else sys.exit(f"{log} has no KL.")


arguments.folder.mkdir(parents=True, exist_ok=True)
judged_text.write_text(novels(data), "utf-8")
panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
for name in arguments.model or MODELS:
    (folder := arguments.folder / name).mkdir(exist_ok=True)
    exact, logits, matrix = float_model(name, folder), folder / "logits", folder / "imatrix.gguf"
    made(logits, *judge, "-m", exact, "--kl-divergence-base", logits)
    made(matrix, "llama-imatrix", "-m", exact, "-f", calibration, "-c", 512, "--chunks", 64, "-o", matrix, *THREADS)
    # llama.cpp rounds a quantized head's inputs, which adds about 0.05 to GPT-2's KL. So both files keep a float head.
    their_head = ("--output-tensor-type", "f16", "--token-embedding-type", "f16") if name == "GPT-2" else ()
    our_head = ("--head-bits", "none") if name == "GPT-2" else ()
    panel = panels[name] = {"llama-quantize --imatrix": [], f"woq, {arguments.method}": []}
    for mix in arguments.mix or MIXES:
        theirs, ours = folder / f"{mix}.gguf", folder / f"{mix}-{arguments.method}.gguf"
        made(theirs, "llama-quantize", "--imatrix", matrix, *their_head, exact, theirs, mix)
        size = ("--gguf-type", "auto", "--target-size", theirs.stat().st_size, *our_head)
        method = ("--method", arguments.method, "--calibration", calibration, "--samples", 64)
        made(ours, *WOQ, "quantize", MODELS[name], "-o", ours, *size, *method)
        results = judged(theirs, logits), judged(ours, logits)
        for points, result in zip(panel.values(), results, strict=True):
            points.append(result)
        sides = "; ".join(f"{size:,} bytes, KL {kl:.4f}" for size, kl in results)
        print(f"{name} {mix}, theirs and ours: {sides}; ratio {results[1][1] / results[0][1]:.2f}", flush=True)
if arguments.plot:
    arguments.plot.write_text(size_plot(panels, arguments.mix or MIXES), "utf-8")
