from typing import Annotated, Any

import typer

from woqtool.checkpoint.reader import DEFAULT_PATH, Checkpoint
from woqtool.checkpoint.summary import summarize
from woqtool.cli import contents, options
from woqtool.cli.output import print_facts, print_json, say
from woqtool.errors import DamagedFileError, InputError, VerificationError
from woqtool.progress import notice
from woqtool.text import some_of


def inspect(
    path: options.CheckpointPath = DEFAULT_PATH,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer, not each kind of layer.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read the whole file and check its checksums.")] = False,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show a checkpoint's source, settings, sizes and layers."""
    try:
        checkpoint = Checkpoint(path)
    except DamagedFileError as error:
        raise (VerificationError(str(error)) if verify else error) from None
    summary = summarize(checkpoint.layers.values(), checkpoint.floats, checkpoint.ignored, checkpoint.file_bytes)
    damaged = checkpoint.damaged_tensors() if verify else []
    if verify and not damaged:
        _verify_fit(checkpoint)
    exports = {} if damaged else _exports(checkpoint)
    if json:
        header = {"path": path, "format_version": checkpoint.format_version, "source": checkpoint.source}
        verdict = {"verified": not damaged, "damaged": damaged} if verify else {}
        print_json(
            header
            | {"settings": checkpoint.settings, "files": checkpoint.file_names()}
            | summary
            | {"exports": exports}
            | verdict
        )
    else:
        facts = {
            "Checkpoint": f"{path}, format version {checkpoint.format_version}",
            "Source": contents.source_name(checkpoint.source),
            "Fingerprint": "unknown" if "imported" in checkpoint.source else checkpoint.source.get("fingerprint"),
            "Settings": contents.settings_line(checkpoint.settings),
        }
        print_facts(facts | contents.size_facts(summary) | {"Files": ", ".join(checkpoint.file_names())})
        say()
        contents.print_layers(summary, every=layers)
        if exports:
            say()
            contents.print_exports(exports)
        if verify and not damaged:
            say(f"\nVerified: all {len(checkpoint.extents)} tensors match their checksums and the config.", "green")
    if damaged:
        notice(f"{path} is damaged: the checksum fails for {some_of(damaged)}. Copy it again, or quantize again.")
        raise typer.Exit(VerificationError.exit_code)


def _verify_fit(checkpoint: Checkpoint) -> None:
    from woqtool.models.fit import verify_fit

    try:
        verify_fit(checkpoint)
    except InputError as error:
        raise VerificationError(str(error)) from None


def _exports(checkpoint: Checkpoint) -> dict[str, Any]:
    from woqtool.formats.contents import Contents
    from woqtool.formats.table import assess_all

    try:
        return assess_all(Contents.of(checkpoint))
    except InputError as error:  # the rest of the summary still helps
        notice(f"Exports can't be assessed: {error}")
        return {}
