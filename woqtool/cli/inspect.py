from typing import Annotated, Any

import typer

from woqtool.base.errors import DamagedFileError, VerificationError
from woqtool.base.progress import notice
from woqtool.base.text import some_of
from woqtool.cli import contents, options
from woqtool.cli.output import print_facts, print_json, say
from woqtool.storage.checkpoint.reader import DEFAULT_PATH


def inspect(
    path: options.QuantizedPath = DEFAULT_PATH,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer, not each kind of layer.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read the whole file and check its checksums.")] = False,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show a quantized model's source, settings, sizes and layers."""
    details = inspect_model(path, verify)
    if json:
        print_json(details)
    else:
        print_facts(_facts(details))
        say()
        contents.print_layers(details, every=layers)
        if details["exports"]:
            say()
            contents.print_exports(details["exports"])
        if details.get("verified") and details["has_checksums"]:
            say("\nVerified: every tensor matches its checksum.", "green")
        elif details.get("verified"):
            say(
                "\nIt has no checksums, but every tensor can be read. `woq diagnose` compares it with its source.",
                "yellow",
            )
    if damaged := details.get("damaged"):
        what = "the checksum fails for" if details["has_checksums"] else "there are values that are no numbers in"
        notice(f"{path} is damaged: {what} {some_of(damaged)}. Copy it again, or quantize again.")
        raise typer.Exit(VerificationError.exit_code)


def inspect_model(path: str, verify: bool) -> dict[str, Any]:
    from woqtool.targets.opening import open_stored

    try:
        details = {"path": path} | open_stored(path).inspect(verify)
    except DamagedFileError as error:
        raise (VerificationError(str(error)) if verify else error) from None
    return details | ({"verified": not details["damaged"]} if verify else {})


def _facts(details: dict[str, Any]) -> dict[str, Any]:
    source, keys = details["source"], details.get("metadata")
    kind = f"format version {details['format_version']}" if "format_version" in details else details["format"]
    facts = {
        "Checkpoint": f"{details['path']}, {kind}",
        "Source": contents.source_name(source),
        "Fingerprint": "unknown" if "imported" in source else source.get("fingerprint"),
        "Settings": contents.settings_line(details["settings"]) or "unknown",
    }
    if keys:
        facts["Type"] = details["file_type"] or "unknown"
        facts["Tokenizer"] = f"{keys.get('tokenizer.ggml.model')}, split as for {keys.get('tokenizer.ggml.pre')}"
        facts["Chat template"] = "yes" if keys.get("tokenizer.chat_template") else "none"
    return facts | contents.size_facts(details) | {"Files": ", ".join(details["files"])}
