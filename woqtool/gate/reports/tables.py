"""The report's tables as plain text, which every form lays out in its own way."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from woqtool.base.text import describe_runtime, describe_tested, figure, human_bytes, some_of
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.kl_scale import describe_kl
from woqtool.evaluation.paired import Comparison
from woqtool.gate.report import RunReport, VariantReport

COSTLIEST_LAYERS = 5
MOST_FINDINGS = 12
OTHER_ENGINES = ("llama.cpp", "transformers", "server")


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]
    text_columns: int  # the rest are numbers


def describe(comparison: Comparison | None) -> str:
    if comparison is None:
        return ""
    text = figure(comparison.difference, "+")
    if comparison.interval:
        text += f" [{comparison.interval[0]:+.3g}, {comparison.interval[1]:+.3g}]"
    return text + ("" if comparison.gained is None else f", {comparison.gained} gained, {comparison.lost} lost")


def metric_values(results: dict[str, dict[str, float | None]]) -> dict[str, float | None]:
    return {
        f"{task}.{name}": value
        for task, metrics in results.items()
        for name, value in metrics.items()
        if not name.endswith("_stderr")
    }


def headline_metrics(report: RunReport) -> list[str]:
    """Those that are checked, or failing that, all."""
    checked = [check.metric for variant in report.variants for check in variant.checks if "." in check.metric]
    return list(dict.fromkeys(checked or [name for v in report.variants for name in metric_values(v.results)]))[:5]


def overview(report: RunReport) -> Table:
    metrics = headline_metrics(report)

    def scores(results: dict[str, dict[str, float | None]]) -> list[str]:
        values = metric_values(results)
        return [figure(values.get(name)) for name in metrics]

    rows = (
        [(report.baseline["name"], "", "", "", *scores(report.baseline["results"]))]
        if report.baseline["results"]
        else []
    )
    for variant in report.variants:
        size = human_bytes(variant.file_bytes) if variant.file_bytes else ""
        rows.append((variant.name, variant.verdict, size, figure(variant.bits_per_weight), *scores(variant.results)))
    return Table(("Variant", "Result", "Size", "Bits", *metrics), rows, 2)


def tested(report: RunReport) -> list[str]:
    """A sentence for each task about the data behind its scores."""
    return [describe_tested(task, facts, report.context) for task, facts in report.tested.items()]


def checks(variant: VariantReport) -> Table:
    rows: list[tuple[str, ...]] = [
        (c.verdict, c.metric, figure(c.value), c.requirement, describe(c.comparison)) for c in variant.checks
    ]
    return Table(("Result", "Metric", "Value", "Must be", "Difference [95% interval]"), rows, 5)


def describe_change(variant: VariantReport) -> str | None:
    """Whether anything has changed since the lock, and once that is known, whether it matters."""
    if variant.changed is None:
        return None
    if not variant.changed:
        return "Nothing has changed since the lock: the checkpoint and its logits are the same, bit for bit."
    what = (
        "The checkpoint has" if "checkpoint" in variant.changed else "The checkpoint is the same, but its logits have"
    )
    held = [check.passed for check in variant.checks if check.rule == "lock"]
    if not held:
        return f"{what} changed since the lock."
    return f"{what} changed since the lock, {'too little to matter' if all(held) else 'and its scores with it'}."


def score_notes(variant: VariantReport) -> list[str]:
    """Sentences made of woq's own words and the scores. They quote no error and no evaluation text."""
    found = [
        *(check.note and f"{check.metric}: {check.note}" for check in variant.checks),
        variant.unheld,
        *(f"Notice: {notice}" for notice in variant.notices),
        describe_change(variant),
        *(
            describe_kl(task, scores, variant.runtime)
            for task, scores in variant.results.items()
            if task in BUILTIN_TASKS
        ),
    ]
    return list(dict.fromkeys(filter(None, found)))


def audit_notes(variant: VariantReport) -> list[str]:
    """What the audit left out, and what it found that the recipe accepts."""
    gap = [f"The audit is not whole. {variant.audit_gap}"] if variant.audit_gap else []
    return gap + [f"Accepted by the recipe as {x['id']}, in {x['layer']}: {x['message']}" for x in variant.accepted]


def notes(variant: VariantReport) -> list[str]:
    found = [
        variant.reason,
        *score_notes(variant),
        variant.diagnosis,
        *audit_notes(variant),
        f"Scored on {describe_runtime(variant.runtime)}." if variant.runtime.get("engine") in OTHER_ENGINES else None,
        f"Ran on {', '.join(variant.nodes)}." if variant.nodes else None,
    ]
    return list(dict.fromkeys(filter(None, found)))


def findings(found: list[dict[str, Any]], most: int = MOST_FINDINGS) -> Table:
    """A row for each, or if there are many, for each kind."""
    groups = defaultdict(list)
    for index, finding in enumerate(found):
        groups[(finding["stage"], finding["pattern"]) if len(found) > most else index].append(finding)
    rows: list[tuple[str, ...]] = [
        (
            some_of([f["layer"] for f in group], 2),
            group[0]["stage"],
            ("In the first: " if group[1:] else "") + group[0]["message"],
        )
        for group in groups.values()
    ]
    return Table(("Layer", "Stage", "Finding"), rows, 3)


def ranking(layers: list[dict[str, Any]], most: int = COSTLIEST_LAYERS) -> Table:
    rows: list[tuple[str, ...]] = [
        (layer["layer"], f"{layer['share']:.1%}", f"{layer['kl']:.2g}", f"{layer['weight_error']:.1%}")
        for layer in layers[:most]
    ]
    return Table(("Costliest healthy layers", "Share of the loss", "Estimated KL", "Weight error"), rows, 1)


def answers(variant: VariantReport, baseline: str) -> Table:
    rows: list[tuple[str, ...]] = [
        (example["prompt"], example["baseline"] or "(nothing)", example["answer"] or "(nothing)")
        for example in variant.answers
    ]
    return Table(("Prompts whose answers changed", f"Answer of {baseline}", "Quantized"), rows, 3)


def moved(variant: VariantReport, baseline: str) -> Table:
    rows: list[tuple[str, ...]] = [
        (one["prompt"], f"{one['task']}.{one['metric']}", figure(one["baseline"]), figure(one["value"]))
        for one in variant.moved
    ]
    return Table(("Passages that moved most", "Metric", baseline[0].upper() + baseline[1:], "Quantized"), rows, 2)


def details(variant: VariantReport, baseline: str, examples: bool = True) -> list[Table | str]:
    """All that is said about a variant, in order."""
    parts: list[Table | str] = [checks(variant), *notes(variant), findings(variant.findings), ranking(variant.ranking)]
    parts += [answers(variant, baseline), moved(variant, baseline)] if examples else []
    return [part for part in parts if isinstance(part, str) or part.rows]
