"""Runs `woq diagnose URL` on sound and broken deployments of a real model, and prints a row of a table for each.

    python -m tests.deployment_table FOLDER [--model MODEL] [--only WORDS] [-- OPTIONS OF woq diagnose]

llama-server, llama-quantize and ollama must be on the PATH. The files are made in FOLDER, unless it has them.
"""

import argparse
import contextlib
import io
import json
import time
from pathlib import Path

import woqtool
from tests import ggufs
from tests.deployments import BROKEN, SOUND
from woqtool.cli.main import run


def make_file(folder, name, model):
    if (path := folder / f"{name}.gguf").exists():
        return
    if name == "F16":
        woqtool.quantize(model, path, gguf_type="F16")
    elif name.endswith("-damaged"):  # One feed-forward matrix has lost a tenth of its rows.
        make_file(folder, sound := name.removesuffix("-damaged"), model)
        ggufs.rewrite(folder / f"{sound}.gguf", path, tensors={"blk.9.ffn_up.weight": every_tenth_row_lost})
    else:
        make_file(folder, "F16", model)
        ggufs.llama_cpp("llama-quantize", folder / "F16.gguf", path, name)


def every_tenth_row_lost(rows):
    rows[::10] = 0
    return rows


def diagnose(deployment, folder, model, options=()):
    """Returns the command's JSON, with its `seconds`."""
    for name in filter(None, (deployment.file, deployment.holds)):
        make_file(folder, name, model)
    with deployment.running(folder, model) as url, contextlib.redirect_stdout(io.StringIO()) as output:
        started = time.perf_counter()
        run(["diagnose", url, "--file", str(folder / f"{deployment.file}.gguf"), "--source", model, "--json", *options])
        return json.loads(output.getvalue()) | {"seconds": time.perf_counter() - started}


def row(deployment, result):
    found = ", ".join(x["pattern"] or "logits" for x in result.get("findings", ())) or result.get("gap") or "none"
    figures = result.get("deployment") or {}
    ratio = f"{figures['error'] / figures['explained']:.2f}" if figures.get("explained") else ""
    kls = [f"{kl:.2g}" if (kl := figures.get(key)) is not None else "" for key in ("runtime_kl", "file_kl")]
    cells = [deployment, result.get("error", found), ratio, *kls, figures.get("written"), f"{result['seconds']:.0f}"]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="")
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_intermixed_args()
    arguments.folder.mkdir(exist_ok=True)
    print("| Deployment | Finding | Error over rounding's | Server's KL | File's KL | Tokens | Seconds |")
    for deployment in (x for x in (*SOUND, *BROKEN) if arguments.only in str(x)):
        print(row(deployment, diagnose(deployment, arguments.folder, arguments.model, arguments.options)), flush=True)


if __name__ == "__main__":
    main()
