"""The report's tables and notes as plain text, which each format lays out in its own way."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from woqtool.audit.deployment.description import describe_deployment
from woqtool.base.text import describe_runtime, describe_tested, figure, human_bytes, some_of
from woqtool.evaluation.builtin import describe_scores
from woqtool.evaluation.paired import Comparison
from woqtool.gate.report import RunReport, VariantReport

MOST_FINDINGS = 12


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    text_columns: int  # how many leading columns are text. The others are numbers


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
    """Returns the overview's metrics: the first five that are checked, or the first five of all if none is."""
    checked = [check.metric for variant in report.variants for check in variant.checks if "." in check.metric]
    return list(dict.fromkeys(checked or [name for v in report.variants for name in metric_values(v.results)]))[:5]


def overview(report: RunReport) -> Table:
    metrics = headline_metrics(report)

    def scores(results: dict[str, dict[str, float | None]]) -> list[str]:
        values = metric_values(results)
        return [figure(values.get(name)) for name in metrics]

    baseline = report.baseline
    rows = [(baseline["name"], "", "", "", *scores(baseline["results"]))] if baseline["results"] else []
    for variant in report.variants:
        size = human_bytes(variant.file_bytes) if variant.file_bytes else ""
        rows.append((variant.name, variant.verdict, size, figure(variant.bits_per_weight), *scores(variant.results)))
    return Table(("Variant", "Result", "Size", "Bits", *metrics), rows, 2)


def tested(report: RunReport) -> list[str]:
    return [describe_tested(task, facts, report.context_of(task)) for task, facts in report.tested.items()]


def checks(variant: VariantReport) -> Table:
    rows = [(c.verdict, c.metric, figure(c.value), c.requirement, describe(c.comparison)) for c in variant.checks]
    return Table(("Result", "Metric", "Value", "Must be", "Difference [95% interval]"), rows, 5)


def describe_change(variant: VariantReport) -> str | None:
    """Says whether anything has changed since the lock and, once the scores are checked, whether that matters."""
    if variant.changed is None:
        return None
    if not variant.changed:
        return "Nothing has changed since the lock: the checkpoint and its logits are the same, bit for bit."
    is_new_file = "checkpoint" in variant.changed
    what = "The checkpoint has" if is_new_file else "The checkpoint is the same, but its logits have"
    passes = [check.passed for check in variant.checks if check.rule == "lock"]
    if not passes:
        return f"{what} changed since the lock."
    return f"{what} changed since the lock, {'too little to matter' if all(passes) else 'and its scores with it'}."


def score_notes(variant: VariantReport) -> list[str]:
    """Returns the notes that are safe to publish, since they quote no error and no evaluation text."""
    notes = [check.note and f"{check.metric}: {check.note}" for check in variant.checks]
    notes += [variant.unheld, *(f"Notice: {notice}" for notice in variant.notices), describe_change(variant)]
    notes += describe_scores(variant)
    return _distinct(notes)


def _distinct(notes: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, notes)))


def audit_notes(variant: VariantReport) -> list[str]:
    """Returns notes on what the audit left out, and on its findings that the recipe accepts."""
    gap = [f"The audit is not whole. {variant.audit_gap}"] if variant.audit_gap else []
    return gap + [f"Accepted by the recipe as {x['id']}, in {x['layer']}: {x['message']}" for x in variant.accepted]


def findings(found: list[dict[str, Any]]) -> Table:
    """Returns a row for each finding, or for each stage and pattern if there are more than MOST_FINDINGS."""
    groups = defaultdict(list)
    for index, finding in enumerate(found):
        groups[(finding["stage"], finding["pattern"]) if len(found) > MOST_FINDINGS else index].append(finding)
    rows = []
    for first, *others in groups.values():
        layers = some_of([finding["layer"] for finding in (first, *others)], 2)
        rows.append((layers, first["stage"], ("In the first: " if others else "") + first["message"]))
    return Table(("Layer", "Stage", "Finding"), rows, 3)


def ranking(layers: list[dict[str, Any]], most: int = 5) -> Table:
    rows = [
        (layer["layer"], f"{layer['share']:.1%}", f"{layer['kl']:.2g}", f"{layer['weight_error']:.1%}")
        for layer in layers[:most]
    ]
    return Table(("Costliest healthy layers", "Share of the loss", "Estimated KL", "Weight error"), rows, 1)


def answers(variant: VariantReport, baseline: str) -> Table:
    rows = [
        (example["prompt"], example["baseline"] or "(nothing)", example["answer"] or "(nothing)")
        for example in variant.answers
    ]
    return Table(("Prompts whose answers changed", f"Answer of {baseline}", "Quantized"), rows, 3)


def moved(variant: VariantReport, baseline: str) -> Table:
    rows = [
        (one["prompt"], f"{one['task']}.{one['metric']}", figure(one["baseline"]), figure(one["value"]))
        for one in variant.moved
    ]
    return Table(("Passages that moved most", "Metric", baseline[0].upper() + baseline[1:], "Quantized"), rows, 2)


def details(variant: VariantReport, baseline: str, examples: bool = True) -> list[Table | str]:
    notes = [variant.reason, *score_notes(variant), variant.diagnosis, *audit_notes(variant)]
    if variant.deployment:
        notes += describe_deployment(variant.deployment)
    if variant.runtime.get("engine") in ("llama.cpp", "transformers", "server"):
        notes.append(f"Scored on {describe_runtime(variant.runtime)}.")
    if variant.nodes:
        notes.append(f"Ran on {', '.join(variant.nodes)}.")
    diagnosis = [findings(variant.findings), ranking(variant.ranking)]
    quotes = [answers(variant, baseline), moved(variant, baseline)] if examples else []
    return without_empty([checks(variant), *_distinct(notes), *diagnosis, *quotes])


def without_empty(parts: Iterable[Table | str]) -> list[Table | str]:
    return [part for part in parts if isinstance(part, str) or part.rows]
