"""Times `woq quantize` against llama-quantize, and measures the peak memory of quantizing and of the fidelity task."""

import argparse
import statistics
from pathlib import Path

from measure import WOQ, float_gguf, measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a float model's folder, as from random_model.py")
parser.add_argument("llama_cpp", type=Path, help="the folder of llama.cpp's programs, built for this CPU")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
model, threads = arguments.model, arguments.threads

gguf, packed = float_gguf(model), model / "packed.safetensors"

ratios = []
for _ in range(arguments.rounds):
    peer = measure(arguments.llama_cpp / "llama-quantize", "--pure", gguf, model / "q.gguf", "Q4_0", threads)
    ours = measure(*WOQ, "quantize", model, "-o", packed, "--force", "--threads", threads)
    ratios.append(ours.seconds / peer.seconds)
    print(f"llama-quantize {peer.seconds:.1f} s; woq {ours.seconds:.1f} s, peak {ours.peak_bytes / 1e9:.2f} GB")
print(f"woq takes {statistics.median(ratios):.2f} times llama-quantize's time")

fidelity = measure(*WOQ, "eval", packed, "--task", "fidelity", "--limit", 4, "--source", model, "--threads", threads)
print(f"fidelity: peak {fidelity.peak_bytes / 1e9:.2f} GB, for a file of {packed.stat().st_size / 1e9:.2f} GB")
