from dataclasses import asdict
from typing import Annotated

import typer

from woqtool.checkpoint.reader import DEFAULT_PATH
from woqtool.cli import options
from woqtool.cli.options import choice
from woqtool.cli.output import print_json, say, say_next
from woqtool.text import human_bytes

FORMATS = ("compressed-tensors", "gguf", "gptq", "awq", "dense")


def export(
    format: Annotated[str, choice(FORMATS, "gguf is a file, and the rest are folders.")],
    output: Annotated[str, typer.Option("-o", "--output", metavar="PATH", help="The file or folder to write.")],
    path: Annotated[str, typer.Argument(metavar="[CKPT]", help="A checkpoint.")] = DEFAULT_PATH,
    dtype: Annotated[str, choice(("fp32", "bf16", "fp16"), "For layers that become floats. fp32 is exact.")] = "fp32",
    report: Annotated[
        str | None, typer.Option(metavar="PATH", help="A gate's report, for the model card. By default woq-report's.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a checkpoint's codes in another program's format."""
    from woqtool import api

    result = api.export(path, output, format=format, dtype=dtype, report=report, force=force)
    if json:
        print_json(asdict(result) | {"path": str(result.path)})
        return
    values = "with exactly the checkpoint's values" if result.exact else "with the rounding noted above"
    say(f"Wrote {result.path}: {format}, {human_bytes(result.bytes)}, {values}.")
    say(f"It is for {', '.join(result.runtimes)}.")
    command = ["llama-server", "-m"] if format == "gguf" else ["hf", "upload", "OWNER/NAME"]
    say_next(*command, str(result.path))
