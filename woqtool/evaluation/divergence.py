"""How far a model's next-token distribution is from the float model's. Every built-in task measures this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from woqtool.cache import Cache
from woqtool.engine.interface import Engine, to_log_probabilities
from woqtool.errors import InputError
from woqtool.evaluation.batching import by_length, logit_chunks
from woqtool.evaluation.scores import Metric, Samples, Tail, TaskScores
from woqtool.progress import progress

METRICS = ("kl", "kl_p99", "top1")

# Each token's KL, whether its likeliest successor agrees, and each passage's count of tokens.
Divergences = tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    reference_tokens: list[int]
    scored: int  # how many of the last positions of each are compared


@dataclass(frozen=True)
class Reference:
    """The float model. With a cache its decoder runs once for all variants: what its head sees is far smaller than
    its logits."""

    engine: Engine
    cache: Cache | None = None
    identity: object = None

    def hidden(self, sequences: Sequence[list[int]], scored: Sequence[int]) -> NDArray[np.float32]:
        if self.cache is None:
            return self.engine.hidden(sequences, scored)
        key = ["hidden", self.identity, sequences, scored]
        return self.cache.array(key, lambda: self.engine.hidden(sequences, scored))


def divergences(
    logits: NDArray[np.float32], reference_logits: NDArray[np.float32]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each row: KL(reference || model) in nats, and whether both rank one token first. Overwrites both."""
    agree = logits.argmax(axis=1) == reference_logits.argmax(axis=1)
    kl = np.empty(len(logits))
    rows = zip(to_log_probabilities(logits), to_log_probabilities(reference_logits), strict=True)
    with np.errstate(invalid="ignore"):
        for index, (model, reference) in enumerate(rows):
            probabilities = np.exp(reference)
            kl[index] = (probabilities * (reference - model)).sum(where=probabilities != 0)
    return np.maximum(kl, 0), agree  # rounding can leave a true zero just below it


def measure(
    task: str, passages: Sequence[Passage], engine: Engine, reference: Reference, batch_size: int | None
) -> Divergences:
    if engine.vocabulary != reference.engine.vocabulary:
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
                found = divergences(engine.logits(actual[rows]), reference.engine.logits(expected[rows]))
                kl[places[rows]], agree[places[rows]] = found
                advance(rows.stop - rows.start)
    return kl, agree, counts.astype(np.float64)


def summarize(shards: Sequence[Divergences]) -> TaskScores:
    kl, agree, lengths = (np.concatenate(column) for column in zip(*shards, strict=True))
    starts = (np.cumsum(lengths) - lengths).astype(int)
    metrics = {
        "kl": Metric.of(Samples(np.add.reduceat(kl, starts), lengths), higher_is_better=False),
        "kl_p99": Metric(float(np.quantile(kl, 0.99)), None, higher_is_better=False, tail=Tail.of(kl, lengths, 0.01)),
        "top1": Metric.of(Samples(np.add.reduceat(agree, starts), lengths), higher_is_better=True),
    }
    return TaskScores(len(lengths), metrics)


def reference_scores(like: TaskScores) -> TaskScores:
    """The float model's own on the same passages: by definition, it never diverges from itself."""
    samples = like.metrics["kl"].samples
    assert samples is not None
    tokens = int(samples.weights.sum())
    return summarize([(np.zeros(tokens), np.ones(tokens), samples.weights)])
