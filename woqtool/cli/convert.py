"""`woq export` and `woq import`, which convert between a checkpoint and other programs' formats."""

from dataclasses import asdict
from typing import Annotated

import typer

import woqtool
from woqtool.base.option import one_of
from woqtool.base.text import human_bytes
from woqtool.cli import contents, options
from woqtool.cli.output import print_facts, print_json, say, say_next
from woqtool.formats.gptq import CONVENTIONS
from woqtool.formats.table import FORMATS
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.storage.checkpoint.reader import DEFAULT_PATH


def export(
    format: Annotated[str, options.flag(one_of(FORMATS), "gguf is a file, and the rest are folders.")],
    output: options.Output,
    path: options.CheckpointPath = DEFAULT_PATH,
    dtype: Annotated[str, options.flag(one_of(FLOAT_TYPES), "For layers that become floats.")] = "fp32",
    report: Annotated[
        str | None, typer.Option(metavar="PATH", help="A gate's report, for the model card. By default woq-report's.")
    ] = None,
    force: options.Force = False,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a checkpoint's codes in another program's format."""
    result = woqtool.export(path, output, format=format, dtype=dtype, report=report, force=force)
    if json:
        print_json(asdict(result) | {"path": str(result.path)})
        return
    values = "with exactly the checkpoint's values" if result.exact else "with the rounding noted above"
    say(f"Wrote {result.path}: {format}, {human_bytes(result.bytes)}, {values}.")
    say(f"It is for {', '.join(result.runtimes)}.")
    command = ["llama-server", "-m"] if format == "gguf" else ["hf", "upload", "OWNER/NAME"]
    say_next(*command, str(result.path))


def import_(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A quantized model's Hub id, or its folder.")],
    output: options.Output = DEFAULT_PATH,
    force: options.Force = False,
    revision: options.Revision = None,
    gptq_format: Annotated[
        str | None, options.flag(one_of(CONVENTIONS), "The zero points' convention, if the file declares it wrongly.")
    ] = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Turn a compressed-tensors, GPTQ or AWQ model into a checkpoint, without loss."""
    result = woqtool.import_checkpoint(source, output, revision=revision, gptq_format=gptq_format, force=force)
    details = result.details
    if json:
        print_json(details)
        return
    facts = {
        "Wrote": f"{result.path}, format version {details['format_version']}",
        "Source": f"{contents.source_name(details['source'])}, as {details['settings']['format']}",
    }
    print_facts(facts | contents.size_facts(details))
    say()
    say_next("woq", "diagnose", str(result.path), "--source", "FLOAT_MODEL")
