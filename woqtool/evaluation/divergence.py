"""How far a model's next-token distribution is from the float model's. The fidelity tasks measure this."""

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
from woqtool.engines.remote.transcript import Top
from woqtool.evaluation.batching import by_length, logit_chunks
from woqtool.evaluation.scores import Metric, Record, Samples, Tail, TaskScores
from woqtool.tokenization.interface import MOST_PADDING

if TYPE_CHECKING:  # Every command imports this module, and the cache's locks are slow to import.
    from woqtool.base.cache import Cache

METRICS = ("kl", "kl_p99", "top1")
ANSWERS_AT_ONCE = 32
UNKNOWN = -1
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
    """One value for each position that was compared, in the order of the passages."""

    kl: NDArray[np.float64]
    best: NDArray[np.int64]  # the model's likeliest next token, or UNKNOWN where a server listed none
    reference_best: NDArray[np.int64]
    lengths: NDArray[np.int64]  # each passage's count of positions
    records: list[Record]
    longest: int  # the most tokens that the model read in one passage
    runtime: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    reference_tokens: list[int]
    scored: int  # the number of positions, at the end of both sequences, that are compared
    record: Record = field(default_factory=dict)
    tops: list[Top] | None = None  # for a server's own answer: the top tokens that it listed at each position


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
        """Returns the float model's greedy answers."""
        answers = []
        with progress("The float model's answers", len(prompts)) as advance:
            for start in range(0, len(prompts), ANSWERS_AT_ONCE):
                batch = prompts[start : start + ANSWERS_AT_ONCE]
                answers += self._answer_batch(batch, most_tokens)
                advance(len(batch))
        return answers

    def _answer_batch(self, prompts: Sequence[list[int]], most_tokens: int) -> list[list[int]]:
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


def dense(tops: Sequence[Top], vocabulary: int) -> NDArray[np.float32]:
    """Returns a server's log-probabilities as rows, with minus infinity for the tokens that it didn't list."""
    rows = np.full((len(tops), vocabulary), -np.inf, np.float32)
    for row, top in zip(rows, tops, strict=True):
        row[list(top)] = list(top.values())
    return rows


def measure(
    task: str, passages: Sequence[Passage], engine: Engine, reference: Reference, batch_size: int | None
) -> Divergences:
    if not 0 <= reference.engine.vocabulary - engine.vocabulary <= MOST_PADDING:
        raise InputError(
            f"{engine.label} has {engine.vocabulary} tokens and {reference.engine.label} has "
            f"{reference.engine.vocabulary}, so {task} can't compare them. Give models that share a vocabulary."
        )
    counts = np.array([passage.scored for passage in passages], np.int64)
    starts = np.cumsum(counts) - counts
    kl, best, reference_best = (np.empty(counts.sum(), kind) for kind in (np.float64, np.int64, np.int64))
    is_on_policy = any(passage.tops is not None for passage in passages)
    with progress(task, counts.sum()) as advance:
        for batch in by_length([len(passage.tokens) for passage in passages], batch_size):
            scored = counts[batch].tolist()
            expected = reference.hidden([passages[index].reference_tokens for index in batch], scored)
            tops = [top for index in batch for top in passages[index].tops or ()]
            actual = None if is_on_policy else engine.hidden([passages[index].tokens for index in batch], scored)
            places = np.concatenate([np.arange(starts[index], starts[index] + counts[index]) for index in batch])
            for rows in logit_chunks(len(places), engine.vocabulary):
                logits = dense(tops[rows], engine.vocabulary) if actual is None else engine.logits(actual[rows])
                reference_logits = reference.engine.logits(expected[rows])[:, : engine.vocabulary]
                is_listed = list(map(bool, tops[rows])) if is_on_policy else True
                best[places[rows]] = np.where(is_listed, logits.argmax(axis=1), UNKNOWN)
                reference_best[places[rows]] = reference_logits.argmax(axis=1)
                if is_on_policy or engine.runtime.get("top_logprobs"):
                    logits = pooled(logits, reference_logits)
                kl[places[rows]] = divergences(logits, reference_logits)
                advance(rows.stop - rows.start)
    longest = max((len(passage.tokens) for passage in passages), default=0)
    return Divergences(kl, best, reference_best, counts, [passage.record for passage in passages], longest)


def summarize(shards: Sequence[Divergences]) -> TaskScores:
    """Returns the scores of the positions that the model predicted. By definition, the float model never diverges."""
    kl, best, reference_best, lengths = (
        np.concatenate([getattr(shard, name) for shard in shards])
        for name in ("kl", "best", "reference_best", "lengths")
    )
    is_known = best != UNKNOWN
    if not is_known.any():
        raise InputError(
            "The server wrote no token with log-probabilities that the float model's tokenizer can read. "
            "Check that it serves this model, with `woq diagnose URL --file FILE`."
        )
    owners = np.repeat(np.arange(len(lengths)), lengths)[is_known]
    kl, agree = kl[is_known], (best == reference_best)[is_known]
    records = [record for shard in shards for record in shard.records]
    longest = max(shard.longest for shard in shards)
    exact = _metrics(np.zeros(len(kl)), np.ones(len(kl), bool), owners, len(lengths))
    reference = TaskScores(len(lengths), exact, [], len(kl), longest)
    metrics = _metrics(kl, agree, owners, len(lengths))
    return TaskScores(len(lengths), metrics, records, len(kl), longest, reference=reference, runtime=shards[0].runtime)


def _metrics(kl: NDArray[np.float64], agree: NDArray[Any], owners: NDArray[Any], passages: int) -> dict[str, Metric]:
    """`owners` has the index of each position's passage."""

    def by_passage(values: NDArray[Any] | None) -> NDArray[np.float64]:
        return np.bincount(owners, values, minlength=passages).astype(np.float64)

    lengths = by_passage(None)
    return {
        "kl": Metric.of(Samples(by_passage(kl), lengths), higher_is_better=False),
        "kl_p99": Metric(float(np.quantile(kl, 0.99)), None, higher_is_better=False, tail=Tail.of(kl, lengths, 0.01)),
        "top1": Metric.of(Samples(by_passage(agree), lengths), higher_is_better=True),
    }


def describe_kl(task: str, scores: Mapping[str, float | None], runtime: Mapping[str, Any]) -> str:
    kl, top1 = scores["kl"], scores["top1"]
    if kl is None or top1 is None or not math.isfinite(kl):
        return f"On {task} the model's output is not a number."
    if top := runtime.get("top_logprobs"):
        where = ", in the server's own answers" if runtime.get("on_policy") else ""
        bound = f"That is a lower bound, since the server gives only its top {top} tokens"
        size = f"the KL is at least {kl:.2g}{where}. {bound}"
    else:
        size = f"a KL of {kl:.2g} is {next(words for most, words in SCALE if kl <= most)}"
    return f"On {task} {size}. It picks another next token than the float model {1 - top1:.0%} of the time."
