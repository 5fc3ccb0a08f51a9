"""Prefill and decode beside llama.cpp, in alternating runs with the same threads.

Build llama.cpp for this CPU: a generic build lacks its fast kernels. Its converter needs sentencepiece.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

from measure import WOQ, float_gguf, measure

PAIRS = {
    "Q4_0": "--bits 4 --scheme sym --group-size 32 --head-bits 4",
    "Q4_K": "--bits 4 --scheme asym --group-size 128 --head-bits 4",
    "Q3_K": "--bits 3 --scheme asym --group-size 64 --head-bits 3",
    "Q2_K": "--bits 2 --scheme asym --group-size 32 --head-bits 2",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a float model's folder; if it is absent, the 1.17B model is made there")
parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
parser.add_argument("--types", nargs="+", choices=PAIRS, default=list(PAIRS))
parser.add_argument("--prompt-tokens", type=int, default=512)
parser.add_argument("--deep", action="store_true", help="decode after the prompt, not from an empty context")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
model, threads, prompt, programs = (
    arguments.model,
    arguments.threads,
    arguments.prompt_tokens,
    arguments.llama_cpp / "build/bin",
)
if not model.exists():
    measure(sys.executable, Path(__file__).with_name("random_llama.py"), model)


def theirs(gguf: Path) -> tuple[float, float, float]:
    """Prefill and decode rates, and the file's bits per weight."""
    tests = [f"-p {prompt} -n 0", f"-p 0 -n 64 -d {prompt}"] if arguments.deep else [f"-p {prompt} -n 64"]
    bench = (programs / "llama-bench", "-m", gguf, "-t", threads, "-r", 1, "-o", "json")
    prefill, decode = (row for test in tests for row in json.loads(measure(*bench, *test.split()).output))
    return prefill["avg_ts"], decode["avg_ts"], 8 * prefill["model_size"] / prefill["model_n_params"]


def ours(packed: Path) -> tuple[float, float, float]:
    """Prefill and decode rates, and decode's share of the bandwidth."""
    bench = (*WOQ, "bench", "model", packed, "--threads", threads, "--repeats=1", "--json")
    prefill = json.loads(
        measure(*bench, f"--prompt-tokens={prompt}", f"--new-tokens={64 if arguments.deep else 1}").output
    )
    decode = prefill if arguments.deep else json.loads(measure(*bench, "--prompt-tokens=1").output)
    return prefill["prefill_tokens_per_s"], decode["decode_tokens_per_s"], decode["decode_share_of_bandwidth"]


for name in arguments.types:
    gguf, packed = model / f"{name}.gguf", model / f"{name}.safetensors"
    if not gguf.exists():
        measure(programs / "llama-quantize", "--pure", float_gguf(model, arguments.llama_cpp), gguf, name, threads)
    if not packed.exists():
        measure(*WOQ, "quantize", model, "-o", packed, *PAIRS[name].split())
    summary = json.loads(measure(*WOQ, "inspect", packed, "--json").output)
    bits = 8 * (summary["file_bytes"] - summary["bytes"]["header_and_files"]) / summary["parameters"]
    rounds = [(ours(packed), theirs(gguf)) for _ in range(arguments.rounds)]
    print(f"{name}: {bits:.2f} bits per weight against {rounds[0][1][2]:.2f}")
    for index, phase in enumerate(("prefill", "decode")):
        rates = [statistics.median(pair[side][index] for pair in rounds) for side in (0, 1)]
        ratio = statistics.median(a[index] / b[index] for a, b in rounds)
        print(f"  {phase}: {rates[0]:.1f} against {rates[1]:.1f} tokens/s, {ratio:.2f} times")
    print(f"  decode reads at {statistics.median(a[2] for a, _ in rounds):.0%} of the bandwidth", flush=True)
