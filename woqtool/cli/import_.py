from typing import Annotated

import typer

from woqtool.base.option import one_of
from woqtool.cli import contents, options
from woqtool.cli.output import print_facts, print_json, say, say_next
from woqtool.formats.gptq import CONVENTIONS
from woqtool.storage.checkpoint.reader import DEFAULT_PATH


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
    from woqtool import api

    result = api.import_checkpoint(source, output, revision=revision, gptq_format=gptq_format, force=force)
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
