"""A task's scores, with the per-passage values behind them."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A passage for people to read: its `prompt`, and where the task has them its `target` and the model's `answer`.
Record = dict[str, Any]
RECORD_CHARACTERS = 2000  # A record keeps this much of a prompt's end.


@dataclass(frozen=True)
class Samples:
    """The per-passage values of a metric that is sum(totals) / sum(weights), or the exponential of that ratio."""

    totals: NDArray[np.float64]
    weights: NDArray[np.float64]
    exponential: bool = False

    @property
    def ratio(self) -> float:
        return float(self.totals.sum() / self.weights.sum())

    @property
    def value(self) -> float:
        return exp(self.ratio) if self.exponential else self.ratio

    @property
    def is_binary(self) -> bool:
        """Whether each passage is one answer, right or wrong."""
        return not self.exponential and bool((self.weights == 1).all() and np.isin(self.totals, (0, 1)).all())

    def of_each(self) -> list[float]:
        with np.errstate(all="ignore"):
            ratios = self.totals / self.weights
            return (np.exp(ratios) if self.exponential else ratios).tolist()

    def influences(self) -> NDArray[np.float64]:
        """Returns each passage's influence on the ratio. By the delta method, their mean has the ratio's variance."""
        with np.errstate(invalid="ignore"):
            return (self.totals - self.ratio * self.weights) / self.weights.mean()

    @property
    def stderr(self) -> float | None:
        if len(self.totals) < 2:
            return None
        error = float(self.influences().std(ddof=1)) / math.sqrt(len(self.totals))
        return error * self.value if self.exponential else error


@dataclass(frozen=True)
class Tail:
    """The largest per-token values of a quantile metric, which is the value that a `share` of all tokens exceed."""

    share: float
    values: NDArray[np.float64]  # in descending order
    owners: NDArray[np.float64]  # the index of each value's passage
    weights: NDArray[np.float64]  # tokens in each passage

    @classmethod
    def of(cls, values: NDArray[np.float64], weights: NDArray[np.float64], share: float) -> "Tail":
        kept = np.argsort(-values)[: max(100, int(10 * share * len(values)))]
        owners = np.repeat(np.arange(len(weights), dtype=np.float64), weights.astype(int))
        return cls(share, values[kept], owners[kept], weights)

    def resampled(self, counts: NDArray[np.int64]) -> float:
        """Returns the metric for a bootstrap sample in which passage i was drawn counts[i] times."""
        position = np.searchsorted(np.cumsum(counts[self.owners.astype(int)]), self.share * (counts @ self.weights))
        return float(self.values[min(int(position), len(self.values) - 1)])


@dataclass(frozen=True)
class Metric:
    value: float
    stderr: float | None
    higher_is_better: bool
    samples: Samples | None = None  # None where the metric isn't a ratio of sums
    tail: Tail | None = None  # set only for a quantile

    @classmethod
    def of(cls, samples: Samples, higher_is_better: bool) -> "Metric":
        return cls(samples.value, samples.stderr, higher_is_better, samples)

    @classmethod
    def share(cls, outcomes: Sequence[bool], higher_is_better: bool) -> "Metric":
        return cls.of(Samples(np.array(outcomes, np.float64), np.ones(len(outcomes))), higher_is_better)


@dataclass(frozen=True)
class TaskScores:
    passages: int
    metrics: dict[str, Metric] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)  # one for each passage
    tokens: int = 0  # the number of tokens that were scored or generated
    longest: int = 0  # the most tokens that the model read in one sequence
    datasets: dict[str, str] = field(default_factory=dict)  # the default data of an lm-eval task, or of its members
    reference: "TaskScores | None" = None  # for a built-in task, the float model's scores on the same passages
    unmeasured: dict[str, str] = field(default_factory=dict)  # by metric, why it has no value
    beside: dict[str, Any] = field(default_factory=dict)  # figures that are reported beside the results, by JSON key
    runtime: dict[str, Any] = field(default_factory=dict)  # what this task adds to the facts of the runtime

    def flat(self) -> dict[str, float | None]:
        values: dict[str, float | None] = {}
        for name, metric in self.metrics.items():
            values |= {name: metric.value, f"{name}_stderr": metric.stderr}
        return values | dict.fromkeys(self.unmeasured)

    def log(self) -> list[Record]:
        """Returns each passage's record, with that passage's scores added."""
        columns = {
            name: metric.samples.of_each()
            for name, metric in self.metrics.items()
            if metric.samples and len(metric.samples.totals) == len(self.records)
        }
        return [
            {"passage": index, **record, **{name: values[index] for name, values in columns.items()}}
            for index, record in enumerate(self.records)
        ]

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self), default=np.ndarray.tolist))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "TaskScores":
        def with_arrays(kind: Any, fields: dict[str, Any] | None) -> Any:
            if fields is None:
                return None
            return kind(**{k: np.array(v, np.float64) if isinstance(v, list) else v for k, v in fields.items()})

        metrics = {
            name: Metric(**m | {"samples": with_arrays(Samples, m["samples"]), "tail": with_arrays(Tail, m["tail"])})
            for name, m in data["metrics"].items()
        }
        return replace(cls(**data), metrics=metrics, reference=data["reference"] and cls.from_dict(data["reference"]))


def exp(value: float) -> float:
    """Returns e ** value, or infinity on overflow, which a broken model's perplexity can reach."""
    return math.inf if value > 709 else math.exp(value)


Scores = dict[str, TaskScores]  # by task


def beside_results(scores: Scores) -> dict[str, Any]:
    """Returns what an evaluation or a report has beside its results, by field."""
    unmeasured = {f"{task}.{name}": why for task, found in scores.items() for name, why in found.unmeasured.items()}
    return {key: value for task in scores.values() for key, value in task.beside.items()} | {"unmeasured": unmeasured}


def runtime_of(engine_facts: dict[str, Any], scores: Scores) -> dict[str, Any]:
    return engine_facts | {key: value for task in scores.values() for key, value in task.runtime.items()}


def by_name(scores: Scores) -> dict[str, Metric]:
    return {f"{task}.{name}": metric for task, found in scores.items() for name, metric in found.metrics.items()}
