"""What each calibration text gives on prose, chat and code: the KL of `gptq` at int4, with a float head.

WOQ_DATA_DIR must hold WikiText-2. The code is this Python's standard library, half to calibrate on and half to score.
"""

import argparse
import json
import os
import random
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import woqtool

EXCERPT = slice(2000, 4000)  # of a module, past most licences and imports

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a chat model")
parser.add_argument("--texts", nargs="+", default=["self", "prose", "code"], help="those, or more files")
parser.add_argument("--samples", type=int, default=128)
arguments = parser.parse_args()
data = Path(os.environ["WOQ_DATA_DIR"])

library = Path(sysconfig.get_path("stdlib"))
packages = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib")
modules = sorted(path for folder in ("", *packages) for path in (library / folder).glob("*.py"))
random.Random(0).shuffle(modules)
excerpts = [excerpt for path in modules if (excerpt := path.read_text("utf-8")[EXCERPT])]

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "code.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in excerpts[::2]))
    (folder / "code.txt").write_text("\n".join(text[:1000] for text in excerpts[1::2]), "utf-8")
    files = {"prose": data / "wiki.valid.raw", "code": folder / "code.jsonl"}
    uses: dict[str, tuple[str, dict[str, Any]]] = {
        "prose": ("fidelity", {"data": data / "wiki.test.raw", "limit": 16}),
        "chat": ("chat_fidelity", {}),
        "code": ("fidelity", {"data": folder / "code.txt", "limit": 16}),
    }
    packed = folder / "packed.safetensors"
    for text in arguments.texts:
        settings = {"calibration": str(files.get(text, text)), "samples": arguments.samples, "head_bits": None}
        woqtool.quantize(arguments.model, packed, method="gptq", force=True, **settings)
        for use, (task, options) in uses.items():
            kl = woqtool.evaluate(packed, task, compute="fp32", **options).results[task]["kl"]
            print(f"calibrated on {text}, KL on {use}: {kl:.4f}", flush=True)
