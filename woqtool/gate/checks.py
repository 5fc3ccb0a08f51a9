"""Decides one rule for one variant. Values and limits are always in the metric's own units."""

import math
from dataclasses import dataclass, replace

from woqtool.base.text import figure
from woqtool.evaluation.paired import CONFIDENCE, Comparison, compare
from woqtool.evaluation.scores import Metric
from woqtool.gate.recipe import DEFAULT_MARGIN, Rule

PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"
LARGE_LOSS = 3  # A pass rules out a loss of this many times the margin.
RUINOUS_SHARE = 0.5  # Losing this fraction of a score is ruinous: that must be ruled out, or allowed by a gate.


@dataclass(frozen=True)
class Check:
    metric: str
    rule: str  # a gate's key, or "lock", "finite" or "ruin"
    value: float | None
    limit: float | None
    passed: bool
    requirement: str  # the condition in words, such as "at most 0.1"
    against: str | None = None  # the name of the model that `comparison` compares with
    comparison: Comparison | None = None
    note: str | None = None
    verdict: str = ""
    tolerable: bool = False  # whether `undecided: warn` may let this check through, if it is undecided

    def __post_init__(self) -> None:
        if not self.verdict:
            object.__setattr__(self, "verdict", PASSED if self.passed else FAILED)


def unmeasurable(rule: Rule, reason: str, value: float | None = None) -> Check:
    return Check(rule.metric, rule.kind, value, None, False, rule.kind, note=reason)


def decide(rule: Rule, metric: Metric, other: Metric | None, against: str, passages: int, confidence: float) -> Check:
    """Applies a rule to a metric. A paired rule is decided by the confidence interval of the loss against `other`,
    the metric of the peer or baseline named `against`. `confidence` is higher than usual at an interim analysis."""
    if not rule.is_paired:
        return _decide_bound(rule, metric, other, against)
    if other is None:
        return unmeasurable(rule, f"{against} has no such score to compare with.", metric.value)
    worse = -1 if metric.higher_is_better else 1  # the sign of a loss
    threshold, reason = _threshold(rule, other.value, worse, against)
    margin = worse * (threshold - other.value)  # the loss that the rule allows
    loss = worse * (metric.value - other.value)
    large = margin + (LARGE_LOSS - 1) * abs(margin) or LARGE_LOSS * DEFAULT_MARGIN * abs(other.value)
    comparison = compare(metric, other, confidence)
    limit, note, past_limit = threshold, None, loss > margin
    if not math.isfinite(loss):
        verdict, note = FAILED, f"The score is {metric.value}, and that of {against} {other.value}."
    elif comparison.interval:
        least, most = sorted(worse * end for end in comparison.interval)
        if rule.kind == "no_worse_than":  # it fails only if the whole interval is past the margin
            limit += worse * (loss - least)
        past_limit = worse * (metric.value - limit) > 0
        # An interim analysis skips the rest of the data, so it passes only if the whole interval is within the margin.
        enough = margin if confidence > CONFIDENCE else large
        if least > margin:
            verdict = FAILED
        elif most <= enough and not past_limit:
            verdict = PASSED
        else:
            verdict, note = UNDECIDED, _small_sample_note(least, most, margin, large, passages)
    elif metric.samples or metric.tail:
        verdict, note = UNDECIDED, "The sample is too small: one passage gives no interval."
    else:
        verdict = PASSED if loss <= margin else FAILED
        if passages:
            note = "No paired interval can be had for this metric, so the measured values decide."
    reason += ", at 95% confidence" if rule.kind == "no_worse_than" and comparison.interval else ""
    requirement = f"{'at most' if worse > 0 else 'at least'} {figure(limit)} ({reason})"
    is_small = loss <= margin or loss < RUINOUS_SHARE * abs(other.value)
    tolerable = verdict == UNDECIDED and not past_limit and is_small
    check = Check(rule.metric, rule.kind, metric.value, limit, verdict == PASSED, requirement, against, comparison)
    return replace(check, note=note, verdict=verdict, tolerable=tolerable)


def _decide_bound(rule: Rule, metric: Metric, other: Metric | None, against: str) -> Check:
    def holds(value: float) -> bool:
        return math.isfinite(value) and (value <= rule.amount if rule.kind == "max" else value >= rule.amount)

    note = None
    if not math.isfinite(metric.value):
        note = f"The score is {metric.value}."
    elif other and not holds(metric.value) and not holds(other.value):
        note = f"This bound is missed by {against} too, at {figure(other.value)}: quantizing is not the cause."
    requirement = f"{'at most' if rule.kind == 'max' else 'at least'} {figure(rule.amount)}"
    check = Check(rule.metric, rule.kind, metric.value, rule.amount, holds(metric.value), requirement, note=note)
    return replace(check, against=against, comparison=compare(metric, other)) if other else check


def _threshold(rule: Rule, other: float, worse: int, against: str) -> tuple[float, str]:
    """Returns the worst value that a paired rule allows, and that rule in words."""
    if rule.kind == "max_drop":
        return other + worse * rule.amount, f"within {rule.amount:g} of {against}"
    if rule.kind == "max_ratio":
        return other * rule.amount**worse, f"within {rule.amount:g} times of {against}"
    reason = f"no worse than {against} by over {100 * rule.amount:g}%"
    return other + worse * rule.amount * abs(other), reason


def _small_sample_note(least: float, most: float, margin: float, large: float, passages: int) -> str:
    note = (
        f"The sample is too small: after {passages:,} passages the loss may be from {least:.2g} to {most:.2g}, and "
        f"this gate allows {margin or 0:.2g}."
    )
    # An interval narrower than this gap can't contain both the margin and a large loss, so it decides the check.
    factor = (most - least) / (large - margin) if large > margin else math.inf
    return note + (f" About {float(f'{passages * factor**2:.2g}'):,.0f} would decide it." if 1 < factor < 1e4 else "")
