"""Compares two models by their differences on each passage, since passages differ far more than the models do."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from woqtool.evaluation.scores import Metric, Samples, Tail, exp

CONFIDENCE = 0.95
BOOTSTRAP_ROUNDS = 500


@dataclass(frozen=True)
class Comparison:
    difference: float  # this model's metric minus the other's
    interval: tuple[float, float] | None  # the difference's confidence interval, if the metric and sample allow one
    gained: int | None = None  # answers that only this model got right
    lost: int | None = None  # answers that only the other model got right


def t_quantile(degrees_of_freedom: int, confidence: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))


def compare(metric: Metric, other: Metric, confidence: float = CONFIDENCE) -> Comparison:
    difference = metric.value - other.value
    a, b = metric.samples, other.samples
    if not math.isfinite(difference):
        return Comparison(difference, None)
    if a and b and len(a.totals) == len(b.totals):
        if a.is_binary and b.is_binary:
            return _compare_answers(a, b, confidence)
        return Comparison(difference, _t_interval(a, b, confidence))
    if metric.tail and other.tail and len(metric.tail.weights) == len(other.tail.weights) > 1:
        return Comparison(difference, _around(difference, _bootstrap_half_width(metric.tail, other.tail, confidence)))
    return Comparison(difference, None)


def _around(centre: float, half_width: float) -> tuple[float, float]:
    return centre - half_width, centre + half_width


def _t_interval(a: Samples, b: Samples, confidence: float) -> tuple[float, float] | None:
    count = len(a.totals)
    if count < 2:
        return None
    error = float((a.influences() - b.influences()).std(ddof=1)) / math.sqrt(count)
    low, high = _around(a.ratio - b.ratio, t_quantile(count - 1, confidence) * error)
    # A perplexity's interval is symmetric in its logarithm.
    return (b.value * (exp(low) - 1), b.value * (exp(high) - 1)) if a.exponential else (low, high)


def _compare_answers(a: Samples, b: Samples, confidence: float) -> Comparison:
    """Compares accuracies by the interval of Agresti and Min (2005). It adds half a count to each cell of the 2 x 2
    table, which keeps the coverage when few answers flip."""
    gained, lost = int((a.totals > b.totals).sum()), int((a.totals < b.totals).sum())
    count = len(a.totals) + 2
    error = math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / count) / count
    interval = _around((gained - lost) / count, t_quantile(count, confidence) * error)
    return Comparison(a.value - b.value, interval, gained, lost)


def _bootstrap_half_width(a: Tail, b: Tail, confidence: float) -> float:
    count = len(a.weights)
    random = np.random.default_rng(0)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(BOOTSTRAP_ROUNDS))
    return t_quantile(count - 1, confidence) * float(np.std([a.resampled(draw) - b.resampled(draw) for draw in draws]))
