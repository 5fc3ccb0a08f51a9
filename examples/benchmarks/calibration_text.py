"""Compares calibration texts by the KL on prose, chat and code, for `gptq` at int4 with a float head.

WOQ_DATA_DIR must hold WikiText-2 and LAMBADA. Prose and code are each scored twice: on a held-out part of the
calibration corpus (WikiText, and this Python's standard library), and on another corpus (novels, and huggingface_hub).
"""

import argparse
import json
import os
import random
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from measure import novels

import woqtool

EXCERPT = slice(2000, 4000)  # the characters to take from a module, which skip most licences and imports

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a chat model")
parser.add_argument("--texts", nargs="+", default=["self", "prose", "code"], help="those, or more files")
parser.add_argument("--samples", type=int, default=128)
arguments = parser.parse_args()
data = Path(os.environ["WOQ_DATA_DIR"])


def excerpts(modules: Iterable[Path]) -> list[str]:
    paths = sorted(modules)
    random.Random(0).shuffle(paths)
    return [excerpt for path in paths if (excerpt := path.read_text("utf-8")[EXCERPT])]


library = Path(sysconfig.get_path("stdlib"))
packages = ("asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "urllib")
standard = excerpts(path for folder in ("", *packages) for path in (library / folder).glob("*.py"))
other_code = excerpts(Path(huggingface_hub.__file__).parent.rglob("*.py"))
scored = {
    "WikiText": (data / "wiki.test.raw").read_text("utf-8"),
    "novels": novels(data),
    "the standard library": "\n".join(text[:1000] for text in standard[1::2]),
    "other code": "\n".join(text[:1000] for text in other_code),
}

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "code.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in standard[::2]))
    files = {"prose": data / "wiki.valid.raw", "code": folder / "code.jsonl"}
    uses: dict[str, tuple[str, dict[str, Any]]] = {"chat": ("chat_fidelity", {})}
    for use, text in scored.items():
        (folder / f"{use}.txt").write_text(text, "utf-8")
        uses[use] = ("fidelity", {"data": folder / f"{use}.txt", "limit": 16})
    packed = folder / "packed.safetensors"
    for text in arguments.texts:
        settings = {"calibration": str(files.get(text, text)), "samples": arguments.samples, "head_bits": "none"}
        woqtool.quantize(arguments.model, packed, method="gptq", force=True, **settings)
        for use, (task, options) in uses.items():
            kl = woqtool.evaluate(packed, task, compute="fp32", **options).results[task]["kl"]
            print(f"calibrated on {text}, KL on {use}: {kl:.4f}", flush=True)
