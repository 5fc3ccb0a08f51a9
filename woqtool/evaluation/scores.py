"""A task's scores, with the per-passage values behind them."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Samples:
    """A metric is sum(totals) / sum(weights) over the passages, or the exponential of that."""

    totals: NDArray[np.float64]
    weights: NDArray[np.float64]
    exponential: bool = False

    @property
    def ratio(self) -> float:
        return float(self.totals.sum() / self.weights.sum())

    @property
    def value(self) -> float:
        return exp(self.ratio) if self.exponential else self.ratio

    def influences(self) -> NDArray[np.float64]:
        """Each passage's pull on the ratio. Their mean's variance is the ratio's, to first order."""
        with np.errstate(invalid="ignore"):
            return (self.totals - self.ratio * self.weights) / self.weights.mean()

    @property
    def stderr(self) -> float | None:
        if len(self.totals) < 2:
            return None
        error = float(self.influences().std(ddof=1)) / math.sqrt(len(self.totals))
        return error * self.value if self.exponential else error


@dataclass(frozen=True)
class Metric:
    value: float
    stderr: float | None
    higher_is_better: bool
    samples: Samples | None = None  # None where the metric isn't a ratio of sums

    @classmethod
    def of(cls, samples: Samples, higher_is_better: bool) -> "Metric":
        return cls(samples.value, samples.stderr, higher_is_better, samples)


@dataclass(frozen=True)
class TaskScores:
    passages: int
    metrics: dict[str, Metric] = field(default_factory=dict)

    def flat(self) -> dict[str, float | None]:
        values: dict[str, float | None] = {}
        for name, metric in self.metrics.items():
            values |= {name: metric.value, f"{name}_stderr": metric.stderr}
        return values


def exp(value: float) -> float:
    """A broken model's perplexity may overflow."""
    return math.inf if value > 709 else math.exp(value)
