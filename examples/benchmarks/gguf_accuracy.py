"""Compares the KL of woq's GGUFs with that of `llama-quantize --imatrix`'s files of the same size, and their times.

Both calibrate on the first windows of 512 tokens of wiki.valid.raw, except that `quick` reads its own text.
`llama-perplexity` measures the KL on novels: LAMBADA's last 1,000 passages. WOQ_DATA_DIR must hold both data sets, and
llama.cpp's programs must be on PATH. Files that are already in FOLDER are reused.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from measure import WOQ, measure, novels
from plots import size_plot

from woqtool.storage.gguf.mixes import MIXES


class Model(NamedTuple):
    repository: str
    float_type: str
    mixes: tuple[str, ...]


# llama-quantize can't use its smallest types on rows as narrow as the small models'.
SMALL, WIDE = ("Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K"), ("IQ2_M", "IQ3_XXS", "Q4_K_M")
MODELS = {
    "SmolLM2-1.7B-Instruct": Model("HuggingFaceTB/SmolLM2-1.7B-Instruct", "BF16", WIDE),
    "Granite-3.3-2B": Model("ibm-granite/granite-3.3-2b-instruct", "BF16", WIDE),
    "SmolLM2-135M-Instruct": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "F32", SMALL),
    "GPT-2": Model("openai-community/gpt2", "F32", SMALL),
}
THREADS = ("-t", os.cpu_count())

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("llama_cpp", type=Path, help="its source, for the converter")
parser.add_argument("--model", choices=MODELS, action="append", required=True)
parser.add_argument("--mix", action="append")
parser.add_argument("--method", default="gptq")
parser.add_argument("--samples", type=int, default=64, help="windows to calibrate on; use a FOLDER for each number")
parser.add_argument("--judge", type=Path, action="append", help="a text to measure the KL on, in place of the novels")
parser.add_argument("--chunks", type=int, default=12, help="windows to measure the KL on")
parser.add_argument("--plot", type=Path, help="an SVG file to write")
arguments = parser.parse_args()
data = Path(os.environ["WOQ_DATA_DIR"])
calibration, texts = data / "wiki.valid.raw", arguments.judge or [arguments.folder / "novels.txt"]


def made(path: Path, *command: object) -> Path:
    if not path.exists():
        run = measure(*command)
        print(f"{path.name}: {run.seconds:.0f} s, {run.peak_bytes / 1e9:.1f} GB", flush=True)
    return path


def float_model(name: str, folder: Path) -> Path:
    """Returns the model's float GGUF. The converter rejects GPT-2's published file, so transformers resaves that."""
    model = MODELS[name]
    if name != "GPT-2":
        source = Path(snapshot_download(model.repository, allow_patterns=["*.json", "model*.safetensors"]))
    elif not (source := folder / "float").exists():
        import transformers

        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            kind.from_pretrained(model.repository).save_pretrained(source)
    converter, path = arguments.llama_cpp / "convert_hf_to_gguf.py", folder / f"{model.float_type}.gguf"
    return made(path, sys.executable, converter, source, f"--outtype={model.float_type.lower()}", "--outfile", path)


def their_files(name: str, exact: Path, mixes: list[str]) -> list[Path]:
    matrix, text = exact.with_name("imatrix.gguf"), ("-f", calibration, "-c", 512, "--chunks", arguments.samples)
    made(matrix, "llama-imatrix", "-m", exact, *text, "--no-ppl", "-o", matrix, *THREADS)
    # llama.cpp rounds a quantized head's inputs, which adds about 0.05 to GPT-2's KL. So both files keep a float head.
    head = ("--output-tensor-type", "f16", "--token-embedding-type", "f16") if name == "GPT-2" else ()
    paths = {mix: exact.with_name(f"{mix}.gguf") for mix in mixes}
    return [made(path, "llama-quantize", "--imatrix", matrix, *head, exact, path, mix) for mix, path in paths.items()]


def our_files(name: str, theirs: list[Path]) -> list[Path]:
    """Makes the files in one run if woq knows all their names as sizes, and otherwise each at the size of theirs."""
    folder, mixes = theirs[0].with_name(arguments.method), [path.stem for path in theirs]
    text = () if arguments.method == "quick" else ("--calibration", calibration, "--samples", arguments.samples)
    head = ("--head-bits", "none") if name == "GPT-2" else ()
    command = (
        *WOQ,
        "quantize",
        MODELS[name].repository,
        "--model-name=woq",
        "--method",
        arguments.method,
        *text,
        *head,
    )
    paths = [folder / f"woq-{mix}.gguf" for mix in mixes]
    if mixes[1:] and set(mixes) <= set(MIXES):
        made(paths[0], *command, "--gguf-type", ",".join(mixes), "-o", folder)
    folder.mkdir(exist_ok=True)
    for path, other in zip(paths, theirs, strict=True):
        made(path, *command, "--gguf-type=auto", "--target-size", other.stat().st_size, "-o", path)
    return paths


def judged(path: Path, exact: Path, text: Path) -> tuple[int, float]:
    """Returns a GGUF's size in bytes, and its KL from the float model."""
    logits, log = exact.with_name(f"{text.stem}.logits"), path.with_suffix(f".{text.stem}.log")
    judge = ("llama-perplexity", "-f", text, "-c", 512, "--chunks", arguments.chunks, "--kl-divergence-base", logits)
    made(logits, *judge, *THREADS, "-m", exact)
    if not log.exists():
        command = map(str, (*judge, *THREADS, "-m", path, "--kl-divergence"))
        log.write_bytes(subprocess.check_output(list(command), stderr=subprocess.STDOUT))
    found = re.search(r"Mean +KLD: +([\d.]+)", log.read_text("utf-8", "replace"))
    return path.stat().st_size, float(found[1]) if found else sys.exit(f"{log} has no KL.")


arguments.folder.mkdir(parents=True, exist_ok=True)
(arguments.folder / "novels.txt").write_text(novels(data), "utf-8")
panels = {}
for name in arguments.model:
    (folder := arguments.folder / name).mkdir(exist_ok=True)
    exact, mixes = float_model(name, folder), arguments.mix or list(MODELS[name].mixes)
    theirs = their_files(name, exact, mixes)
    files = {"llama-quantize --imatrix": theirs, f"woq, {arguments.method}": our_files(name, theirs)}
    for text in texts:
        panel = {maker: [judged(path, exact, text) for path in paths] for maker, paths in files.items()}
        panels[f"{name}, {text.stem}"] = panel
        for mix, *results in zip(mixes, *panel.values(), strict=True):
            sides = "; ".join(f"{size:,} bytes, KL {kl:.4f}" for size, kl in results)
            print(f"{name} {mix} on {text.stem}, theirs and ours: {sides}; ratio {results[1][1] / results[0][1]:.2f}")
if arguments.plot:
    arguments.plot.write_text(size_plot(panels, mixes), "utf-8")
