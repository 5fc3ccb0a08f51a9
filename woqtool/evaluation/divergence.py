"""How far a model's next-token distribution is from the float model's. Every built-in task measures this."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.base.progress import progress
from woqtool.engines.interface import Engine, greedy_tokens, to_log_probabilities
from woqtool.evaluation.batching import by_length, logit_chunks
from woqtool.evaluation.scores import Metric, Record, Samples, Tail, TaskScores
from woqtool.tokenization.interface import MOST_PADDING

if TYPE_CHECKING:  # Every command imports this module, and the cache's locks are slow to import.
    from woqtool.base.cache import Cache

METRICS = ("kl", "kl_p99", "top1")
LEAST_POOL = 1e-6  # A smaller remainder of fp32 probabilities is only rounding error.
RUINOUS_KL = 1.5  # past this, the gate fails a variant unless the recipe allows it
# The upper bound of each band of KL on plain text, from docs/measurements.md. Larger models often lose less.
SCALE = (
    (0.02, "negligible, as at 8 bits"),
    (0.1, "small, as in a small model calibrated at 4 bits"),
    (0.35, "noticeable, as in a small model rounded to 4 bits or calibrated at 3"),
    (RUINOUS_KL, "severe, as in a small model rounded to 3 bits or calibrated at 2"),
    (math.inf, "ruinous, as in a small model rounded to 2 bits"),
)


@dataclass(frozen=True)
class Divergences:
    kl: NDArray[np.float64]  # one value for each token
    agree: NDArray[np.float64]  # for each token, 1 if both models find the same next token likeliest
    lengths: NDArray[np.float64]  # each passage's count of tokens
    records: list[Record]
    longest: int  # the most tokens that the model read in one passage


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    reference_tokens: list[int]
    scored: int  # the number of positions, at the end of both sequences, that are compared
    record: Record = field(default_factory=dict)


@dataclass(frozen=True)
class Reference:
    """The float model. `cache` shares its final hidden states, which are far smaller than logits, between variants."""

    engine: Engine
    cache: "Cache | None" = None
    identity: object = None
    _answers: dict[str, list[list[int]]] = field(default_factory=dict)

    def hidden(self, sequences: Sequence[list[int]], scored: Sequence[int]) -> NDArray[np.float32]:
        run = partial(self.engine.hidden, sequences, scored)
        return self.cache.array(["hidden", self.identity, sequences, scored], run) if self.cache else run()

    def answers(self, prompts: Sequence[list[int]], most_tokens: int) -> list[list[int]]:
        write = partial(greedy_tokens, self.engine, prompts, most_tokens)
        if self.cache is not None:
            return self.cache.value(["answers", self.identity, prompts, most_tokens], write)
        if (key := repr((prompts, most_tokens))) not in self._answers:  # A baseline reuses these answers.
            self._answers[key] = write()
        return self._answers[key]


def divergences(logits: NDArray[np.float32], reference_logits: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns KL(reference || model) for each row, in nats. Overwrites both arrays."""
    kl = np.empty(len(logits))
    rows = zip(to_log_probabilities(logits), to_log_probabilities(reference_logits), strict=True)
    with np.errstate(invalid="ignore"):
        for index, (model, reference) in enumerate(rows):
            probabilities = np.exp(reference)
            kl[index] = (probabilities * (reference - model)).sum(where=probabilities != 0)
    return np.maximum(kl, 0)  # rounding can leave a true zero just below it


def pooled(top: NDArray[np.float32], reference_logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Fills in the log-probabilities that a server omits, in the reference's proportions, and overwrites both arrays.
    The KL over the top tokens and one pool of all others is a lower bound on the true KL."""
    for row, reference in zip(top, to_log_probabilities(reference_logits), strict=True):
        missing = np.isneginf(row)
        left = max(1 - np.exp(row[~missing], dtype=np.float64).sum(), LEAST_POOL)
        reference_left = max(np.exp(reference[missing], dtype=np.float64).sum(), 1e-300)
        row[missing] = reference[missing] + np.log(left / reference_left)
    return top


def measure(
    task: str, passages: Sequence[Passage], engine: Engine, reference: Reference, batch_size: int | None
) -> Divergences:
    if not 0 <= reference.engine.vocabulary - engine.vocabulary <= MOST_PADDING:
        raise InputError(
            f"{engine.label} has {engine.vocabulary} tokens and {reference.engine.label} has "
            f"{reference.engine.vocabulary}, so {task} can't compare them. Give models that share a vocabulary."
        )
    counts = np.array([passage.scored for passage in passages], int)
    starts = np.cumsum(counts) - counts
    kl, agree = np.empty(counts.sum()), np.empty(counts.sum())
    with progress(task, counts.sum()) as advance:
        for batch in by_length([len(passage.tokens) for passage in passages], batch_size):
            scored = counts[batch].tolist()
            expected = reference.hidden([passages[index].reference_tokens for index in batch], scored)
            actual = engine.hidden([passages[index].tokens for index in batch], scored)
            places = np.concatenate([np.arange(starts[index], starts[index] + counts[index]) for index in batch])
            for rows in logit_chunks(len(actual), engine.vocabulary):
                logits, reference_logits = engine.logits(actual[rows]), reference.engine.logits(expected[rows])
                reference_logits = reference_logits[:, : engine.vocabulary]
                agree[places[rows]] = logits.argmax(axis=1) == reference_logits.argmax(axis=1)
                if engine.runtime.get("top_logprobs"):
                    logits = pooled(logits, reference_logits)
                kl[places[rows]] = divergences(logits, reference_logits)
                advance(rows.stop - rows.start)
    longest = max((len(passage.tokens) for passage in passages), default=0)
    return Divergences(kl, agree, counts.astype(np.float64), [passage.record for passage in passages], longest)


def summarize(shards: Sequence[Divergences]) -> TaskScores:
    kl = np.concatenate([shard.kl for shard in shards])
    agree = np.concatenate([shard.agree for shard in shards])
    lengths = np.concatenate([shard.lengths for shard in shards])
    starts = (np.cumsum(lengths) - lengths).astype(int)
    metrics = {
        "kl": Metric.of(Samples(np.add.reduceat(kl, starts), lengths), higher_is_better=False),
        "kl_p99": Metric(float(np.quantile(kl, 0.99)), None, higher_is_better=False, tail=Tail.of(kl, lengths, 0.01)),
        "top1": Metric.of(Samples(np.add.reduceat(agree, starts), lengths), higher_is_better=True),
    }
    records = [record for shard in shards for record in shard.records]
    return TaskScores(len(lengths), metrics, records, len(kl), max(shard.longest for shard in shards))


def reference_scores(like: TaskScores) -> TaskScores:
    """Returns the float model's scores on the passages of `like`. By definition, it never diverges from itself."""
    samples = like.metrics["kl"].samples
    assert samples is not None
    tokens = int(samples.weights.sum())
    return summarize([Divergences(np.zeros(tokens), np.ones(tokens), samples.weights, [], like.longest)])


def describe_kl(task: str, scores: Mapping[str, float | None], runtime: Mapping[str, Any]) -> str:
    kl, top1 = scores["kl"], scores["top1"]
    if kl is None or top1 is None or not math.isfinite(kl):
        return f"On {task} the model's output is not a number."
    if top := runtime.get("top_logprobs"):
        size = f"the KL is at least {kl:.2g}. That is a lower bound, since the server gives only its top {top} tokens"
    else:
        size = f"a KL of {kl:.2g} is {next(words for most, words in SCALE if kl <= most)}"
    return f"On {task} {size}. It picks another next token than the float model {1 - top1:.0%} of the time."
