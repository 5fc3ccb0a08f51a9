from pathlib import Path
from typing import Annotated, Any

import typer

import woqtool
from woqtool.base.option import select
from woqtool.base.text import figure, human_bytes
from woqtool.cli import contents, options
from woqtool.cli.output import print_facts, print_json, print_table, say, say_next
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.storage.checkpoint.reader import DEFAULT_PATH


@options.with_flags(select(QuantizeSettings), options.KERNELS)
def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder: a model, or an adapter.")],
    output: options.Output = DEFAULT_PATH,
    force: options.Force = False,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and the size, and stop.")] = False,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Quantize a model's weights into one packed file."""
    given = {name: value for name, value in given.items() if value is not None}
    result = woqtool.quantize(model, output, revision=revision, adapter=adapter, force=force, dry_run=dry_run, **given)
    if json:
        print_json(result.details)
        return
    if result.files:
        _print_ladder([file.details for file in result.files])
        result = result.files[0]
    else:
        if dry_run:
            contents.print_layers(result.details, every=False)
            say()
        _print_summary(result.details)
    say()
    if dry_run:
        if exports := result.details["exports"]:
            contents.print_exports(exports)
            say()
        say("Nothing was written. Run the same command without --dry-run.")
    else:
        checkpoint = [] if str(result.path) == DEFAULT_PATH else [str(result.path)]
        source = ["--source", model] if Path(model).expanduser().is_dir() else []
        source += ["--adapter", adapter] if adapter and Path(adapter).expanduser().is_dir() else []
        if _is_plainly_rounded(result.details):
            say("This was plain rounding. --method quick needs no data either, and about halves the loss at 4 bits.")
        say_next("woq", "eval", *checkpoint, "--task", "fidelity", *source)


def _is_plainly_rounded(details: dict[str, Any]) -> bool:
    """Whether the model was rounded to nearest, at a bit width where that loses much accuracy."""
    return details["settings"]["method"] == "rtn" and 0 < (details["bits_per_weight"] or 0) < 6


def _print_ladder(files: list[dict[str, Any]]) -> None:
    rows = [(x["path"], human_bytes(x["file_bytes"]), figure(x["bits_per_weight"])) for x in files]
    print_table(("Would write" if files[0]["dry_run"] else "Wrote", "Size", "Bits per weight"), rows, 1)


def _print_summary(details: dict[str, Any]) -> None:
    size = human_bytes(details["source_bytes"])
    ratio = details["source_bytes"] / details["file_bytes"]
    facts = {
        "Would write" if details["dry_run"] else "Wrote": details["path"],
        "Source": f"{contents.source_name(details['source'])}, {size}: {ratio:.1f} times as large",
        "Settings": contents.settings_line(details["settings"]),
    } | contents.size_facts(details)
    if "target_bytes" in details:
        least, most = map(human_bytes, details["reachable_bytes"])
        share = details["file_bytes"] / details["target_bytes"]
        facts["Target"] = (
            f"{human_bytes(details['target_bytes'])}, {share:.1%} filled. From {least} to {most} can be reached"
        )
    if dropped := details["dropped"]:
        facts["Dropped"] = f"{len(dropped)} stale buffers that the model computes itself, such as {dropped[0]}"
    print_facts(facts)
