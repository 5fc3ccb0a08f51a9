from dataclasses import asdict
from typing import Annotated, Any

import typer

import woqtool
from woqtool.base.option import select
from woqtool.base.text import describe_runtime, describe_tested, figure
from woqtool.cli import options
from woqtool.cli.output import print_json, print_table, say
from woqtool.evaluation.builtin import describe_scores
from woqtool.evaluation.settings import LIMITS, EvalSettings, assign_data
from woqtool.pipeline.evaluate import Unfinished
from woqtool.storage.checkpoint.reader import DEFAULT_PATH


@options.with_flags(select(EvalSettings), options.RUNTIME)
def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="[CKPT]", help="A checkpoint, a GGUF, a model's id or folder, or a server's URL.")
    ] = DEFAULT_PATH,
    task: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="fidelity, chat_fidelity, long_fidelity, chat_health, or a task of lm-eval. Repeatable.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="[TASK=]FILE", help="A task's data, in place of the Hub's. Repeatable."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL_OR_CKPT", help="Score this too, and show the difference.")
    ] = None,
    source: options.Source = None,
    adapter: options.Adapter = None,
    include_path: Annotated[
        str | None, typer.Option(metavar="DIR", help="Your own lm-eval tasks. Their code runs.")
    ] = None,
    log_samples: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each passage and its scores, as JSON Lines.")
    ] = None,
    served_name: options.ServedName = None,
    allow_code: options.AllowCode = False,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Score a quantized model on the runtime that will serve it, or a float model."""
    tasks = tuple(dict.fromkeys(name.strip() for names in task or () for name in names.split(",") if name.strip()))
    try:
        result = woqtool.evaluate(
            model,
            tasks,
            data=assign_data(data or [], tasks) if tasks else None,
            baseline=baseline,
            source=source,
            adapter=adapter,
            include_path=include_path,
            allow_code=allow_code,
            log_samples=log_samples,
            served_name=served_name,
            **given | {"limit": LIMITS.read(given["limit"])},
        )
    except Unfinished as error:
        if error.finished.results and not json:
            _print_scores(error.finished, given["context"])
        error.details = _as_json(error.finished)
        raise
    if json:
        print_json(_as_json(result))
    else:
        _print_scores(result, given["context"])


def _as_json(result: "woqtool.Evaluation") -> dict[str, Any]:
    return asdict(result) | {"difference": result.difference}


def _print_scores(result: "woqtool.Evaluation", context: int | None) -> None:
    sides = [result] if result.baseline is None else [result, result.baseline]
    difference = result.difference
    rows = []
    for task, metrics in result.results.items():
        for name in (name for name in metrics if not name.endswith("_stderr")):
            values = [_with_error(side.results[task], name) for side in sides]
            if difference is not None:
                interval = (result.intervals or {})[task].get(name, ())
                values += [figure(difference[task].get(name), "+"), " to ".join(f"{end:+.3g}" for end in interval)]
            rows.append([task, name, f"{result.passages[task]:,}", *values])
    scores = ("Value",) if difference is None else ("Model", "Baseline", "Difference", "95% interval")
    print_table(("Task", "Metric", "Passages", *scores), rows, text_columns=2)
    say()
    for note in describe_scores(result):
        say(note)
    for task, tested in result.tested.items():
        say(describe_tested(task, tested, context))
    for side in sides:
        say(f"{side.model}: {describe_runtime(side.runtime)}, {'with' if side.adds_bos else 'no'} BOS")


def _with_error(metrics: dict[str, float | None], name: str) -> str:
    error = metrics.get(f"{name}_stderr")
    return figure(metrics.get(name)) + ("" if error is None else f" ± {error:.2g}")
