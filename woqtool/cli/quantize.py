from pathlib import Path
from typing import Annotated, Any

import typer

from woqtool.checkpoint.reader import DEFAULT_PATH
from woqtool.cli import contents, options
from woqtool.cli.options import choice, number_or_word
from woqtool.cli.output import print_facts, print_json, say, say_next
from woqtool.methods.table import METHODS
from woqtool.pipeline.settings import SELF, SOLVER_DEVICES, TUNE_BY
from woqtool.text import human_bytes

CALIBRATION = "Calibration"


def _calibration(metavar: str, description: str) -> typer.models.OptionInfo:
    return typer.Option(metavar=metavar, help=description, rich_help_panel=CALIBRATION)


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder: a model, or an adapter.")],
    output: Annotated[str, typer.Option("-o", "--output", metavar="PATH", help="The file to write.")] = DEFAULT_PATH,
    force: Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")] = False,
    revision: Annotated[str | None, typer.Option(metavar="REF", help="A branch, tag or commit on the Hub.")] = None,
    adapter: options.Adapter = None,
    bits: Annotated[int, typer.Option(metavar="2|3|4|8", help="Bits for each weight of the block linears.")] = 4,
    scheme: Annotated[
        str | None, choice(("asym", "sym"), "With a zero point for each group, or without. By default, asym.")
    ] = None,
    group_size: Annotated[
        str | None, choice(("auto", "N", "channel"), "Inputs that share a scale: a multiple of 32. By default, auto.")
    ] = None,
    scale_dtype: Annotated[str | None, choice(("bf16", "fp32", "fp16"), "The scales' type. By default, bf16.")] = None,
    sym_range: Annotated[
        str | None, choice(("full", "restricted"), "Whether sym uses its most negative code. By default, full.")
    ] = None,
    head_bits: Annotated[
        str | None, choice((8, 4, 3, 2, "none"), "Bits for the output head and the embedding. By default, 8.")
    ] = None,
    for_: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="gguf|vllm",
            help="Take defaults that are exact and fast there, and refuse a conflict.",
            callback=options.word,
        ),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these layers as floats. Repeatable.")
    ] = None,
    method: Annotated[str, choice(METHODS, "; ".join(f"{n} {m.summary}" for n, m in METHODS.items()) + ".")] = "rtn",
    calibration: Annotated[
        str, _calibration("self|FILE|HUB_DATASET", "The text to calibrate on. With self, the model writes it.")
    ] = SELF,
    samples: Annotated[int, _calibration("N", "Windows of text.")] = 128,
    seq_len: Annotated[int, _calibration("N", "Tokens in each window.")] = 512,
    seed: Annotated[int, _calibration("N", "For the model's own text, and the order of tuning.")] = 0,
    target_bits: Annotated[
        float | None, _calibration("X", "Choose each layer's width, for at most X bits per weight.")
    ] = None,
    solver_device: Annotated[str, choice(SOLVER_DEVICES, "Where calibration runs.", CALIBRATION)] = "cpu",
    tune_by: Annotated[
        str, choice(TUNE_BY, "What a step of tuned spans. auto is model if it fits.", CALIBRATION)
    ] = "auto",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and the exact size, and stop.")] = False,
    isa: options.Isa = None,
    threads: options.Threads = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Quantize a model's weights into one packed file."""
    from woqtool import api

    result = api.quantize(
        model,
        output,
        bits=bits,
        scheme=scheme,
        group_size=None if group_size is None else number_or_word(group_size),
        scale_dtype=scale_dtype,
        sym_range=sym_range,
        head_bits="auto" if head_bits is None else number_or_word(head_bits),
        for_=for_,
        skip=skip or (),
        method=method,
        calibration=SELF if options.word(calibration) == SELF else calibration,
        samples=samples,
        seq_len=seq_len,
        seed=seed,
        target_bits=target_bits,
        solver_device=solver_device,
        tune_by=tune_by,
        revision=revision,
        adapter=adapter,
        force=force,
        dry_run=dry_run,
        isa=isa,
        threads=threads,
    )
    if json:
        print_json(result.details)
        return
    if dry_run:
        contents.print_layers(result.details, every=False)
        say()
    _print_summary(result.details)
    say()
    if dry_run:
        contents.print_exports(result.details["exports"])
        say()
        say("Nothing was written. Run the same command without --dry-run.")
    else:
        checkpoint = [] if output == DEFAULT_PATH else [str(result.path)]
        source = ["--source", model] if Path(model).expanduser().is_dir() else []
        source += ["--adapter", adapter] if adapter and Path(adapter).expanduser().is_dir() else []
        say_next("woq", "eval", *checkpoint, "--task", "fidelity", *source)


def _print_summary(details: dict[str, Any]) -> None:
    size = human_bytes(details["source_bytes"])
    ratio = details["source_bytes"] / details["file_bytes"]
    facts = {
        "Would write" if details["dry_run"] else "Wrote": details["path"],
        "Source": f"{contents.source_name(details['source'])}, {size}: {ratio:.1f} times as large",
        "Settings": contents.settings_line(details["settings"]),
    } | contents.size_facts(details)
    if dropped := details["dropped"]:
        facts["Dropped"] = f"{len(dropped)} stale buffers that the model computes itself, such as {dropped[0]}"
    print_facts(facts)
