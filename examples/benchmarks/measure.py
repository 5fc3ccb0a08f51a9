"""Measures a command's time and peak memory on Linux, and makes the inputs that several benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

WOQ = (sys.executable, "-m", "woqtool")
HUGE_PAGES = ("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")  # for the peers; woq requests huge pages itself


@dataclass(frozen=True)
class Run:
    output: str
    seconds: float
    peak_bytes: int


def measure(*command: object) -> Run:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"{command} failed:\n{errors.read()[-2000:]}")
        return Run(output.read(), seconds, usage.ru_maxrss * 1024)


def novels(data: Path) -> str:
    """Returns LAMBADA's last 1,000 passages."""
    lines = (data / "lambada_test.jsonl").read_text("utf-8").splitlines()[-1000:]
    return "\n\n".join(json.loads(line)["text"] for line in lines)


def float_gguf(model: Path) -> Path:
    if not (gguf := model / "float.gguf").exists():
        measure(*WOQ, "quantize", model, "--gguf-type=F16", "--head-bits=none", "-o", gguf)
    return gguf
