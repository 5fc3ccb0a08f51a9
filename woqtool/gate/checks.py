"""Decides one rule for one variant. Values and limits are always in the metric's own units."""

import math
from dataclasses import dataclass

from woqtool.evaluation.paired import Comparison, compare
from woqtool.evaluation.scores import Metric
from woqtool.gate.recipe import Rule
from woqtool.text import figure


@dataclass(frozen=True)
class Check:
    metric: str
    rule: str  # a gate's key, or "lock"
    value: float | None
    limit: float | None
    passed: bool
    requirement: str  # in words
    against: str | None = None  # what `comparison` is with
    comparison: Comparison | None = None
    note: str | None = None


def undecided(rule: Rule, reason: str, value: float | None = None) -> Check:
    return Check(rule.metric, rule.kind, value, None, False, rule.kind, note=reason)


def decide(rule: Rule, metric: Metric, other: Metric | None, against: str, passages: int) -> Check:
    """`other` is the peer's metric, or the baseline's. Only `max` and `min` can do without it."""
    comparison = compare(metric, other) if other else None
    at_most = rule.kind == "max" or (rule.kind != "min" and not metric.higher_is_better)
    worse = 1 if at_most else -1  # the sign of a loss
    note = None
    if rule.kind in ("max", "min"):
        threshold, reason = rule.amount, ""
    elif other is None:
        return undecided(rule, f"{against} has no such score to compare with.", metric.value)
    elif rule.kind == "max_drop":
        threshold = other.value + worse * rule.amount
        reason = f" (within {rule.amount:g} of {against})"
    elif rule.kind == "max_ratio":
        threshold = other.value * rule.amount**worse
        reason = f" (within {rule.amount:g} times of {against})"
    else:
        threshold = other.value + worse * rule.amount * abs(other.value)
        reason = f" (no worse than {against} by over {100 * rule.amount:g}%, at 95% confidence)"

    limit = threshold
    if other and comparison and comparison.interval:
        low, high = comparison.interval
        kind_end = other.value + (low if at_most else high)
        if rule.kind == "no_worse_than":  # it fails only if even that is past the threshold
            limit += metric.value - kind_end
        if worse * (kind_end - threshold) <= 0:  # otherwise the sample was enough to show the loss
            note = _too_small((high - low) / 2, abs(threshold - other.value), passages)
    elif other and math.isfinite(metric.value):
        note = "No paired interval can be had for this metric and sample, so the measured values decide."
    passed = math.isfinite(metric.value) and math.isfinite(limit) and worse * (metric.value - limit) <= 0
    if not math.isfinite(metric.value):
        note = f"The score is {metric.value}."
    requirement = f"{'at most' if at_most else 'at least'} {figure(limit)}{reason}"
    return Check(
        rule.metric, rule.kind, metric.value, limit, passed, requirement, against if other else None, comparison, note
    )


def _too_small(half_width: float, allowed_loss: float, passages: int) -> str | None:
    if half_width <= allowed_loss:
        return None
    note = f"The sample is too small: {passages:,} passages resolve ±{half_width:.2g}, "
    note += f"and this gate is for losses over {allowed_loss:.2g}."
    needed = passages * (half_width / allowed_loss) ** 2 if allowed_loss > half_width / 1e4 else None
    return note + (f" That takes about {float(f'{needed:.2g}'):,.0f}." if needed else "")
