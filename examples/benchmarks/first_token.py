"""Measures the time from starting a command to its first token, on a second start, and the command's peak memory.

Each command is asked for one token, and is timed until it ends. With --llama-cli, the two take turns.
"""

import argparse
import statistics
from pathlib import Path

from measure import WOQ, Run, measure

PROMPT = "Hello there"
FASTEST = "--no-repack --no-warmup -c 256 -fit off"  # llama-cli's options for a quick start

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a checkpoint or a GGUF")
parser.add_argument("--llama-cli", type=Path, help="that program, to compare with on a chat")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=9)
arguments = parser.parse_args()
model, threads = arguments.model, arguments.threads

commands = {"woq": [*WOQ, "generate", model, "--prompt", PROMPT, "--max-new-tokens", 1, "--threads", threads]}
if arguments.llama_cli:
    commands["woq"].append("--chat")
    theirs = [arguments.llama_cli, "-m", model, "-p", PROMPT, "-n", 1, "-t", threads, "--single-turn", "--offline"]
    commands |= {"llama-cli": theirs, f"llama-cli {FASTEST}": [*theirs, *FASTEST.split()]}
runs: dict[str, list[Run]] = {name: [] for name in commands}
for _ in range(arguments.rounds + 1):
    for name, command in commands.items():
        runs[name].append(measure(*command))
for name, (first, *later) in runs.items():
    seconds, peak = [run.seconds for run in later], max(run.peak_bytes for run in later)
    print(
        f"{name}: median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}, and "
        f"{first.seconds:.2f} s at first; {peak / 1e6:.0f} MB, {peak / model.stat().st_size:.2f} times the file"
    )
