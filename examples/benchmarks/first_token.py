"""Measures the time from starting `woq generate` to its first byte of text, with the checkpoint in the page cache."""

import statistics
import subprocess
import sys
import time

from measure import WOQ

seconds = []
for _ in range(10):
    started = time.perf_counter()
    command = [*WOQ, "generate", sys.argv[1], "--prompt", "Hello there", "--max-new-tokens", "4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if process.stdout is None or not process.stdout.read(1):
            sys.exit(f"{command} wrote nothing")
        seconds.append(time.perf_counter() - started)
        process.stdout.read()
warm = seconds[1:]
print(f"median {statistics.median(warm):.2f} s, from {min(warm):.2f} to {max(warm):.2f}")
