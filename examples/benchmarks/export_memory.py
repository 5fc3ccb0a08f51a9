"""Measures the peak memory and time of exporting an int4 checkpoint to each format."""

import argparse
import tempfile
from pathlib import Path

from measure import WOQ, measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
arguments = parser.parse_args()

for name in ("compressed-tensors", "gguf", "gptq", "awq", "dense"):
    with tempfile.TemporaryDirectory(dir=arguments.checkpoint.parent) as folder:
        run = measure(*WOQ, "export", arguments.checkpoint, "--format", name, "-o", Path(folder, "out"))
        print(f"{name}: peak {run.peak_bytes / 1e9:.2f} GB, {run.seconds:.0f} s", flush=True)
