"""How far a model's next-token distribution is from the float model's, over any text."""

from collections.abc import Callable, Sequence
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from woqtool.engine.interface import Engine, Tokenizer, added_prefix, leading_tokens, to_log_probabilities
from woqtool.errors import InputError
from woqtool.evaluation.batching import by_length, logit_chunks
from woqtool.evaluation.data import find_data, read_text
from woqtool.evaluation.scores import Metric, Samples, Tail, TaskScores
from woqtool.evaluation.settings import FIDELITY, EvalSettings
from woqtool.progress import progress

METRICS = ("kl", "kl_p99", "top1")
WINDOW_TOKENS = 256
MAX_TOKENS = 2_000_000
MAX_CHARACTERS = 16 * MAX_TOKENS  # no text is so long and yet within that

Hidden = Callable[[Sequence[list[int]]], NDArray[np.float32]]
# Each token's KL, whether its likeliest successor agrees, and each window's length.
Divergences = tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]


def default_text() -> str:
    return resources.files(__package__).joinpath("fidelity.txt").read_text(encoding="utf-8")


def fidelity_text(settings: EvalSettings) -> str:
    path = find_data(FIDELITY, settings.data)
    text = default_text() if path is None else read_text(path)
    if not text.strip():
        raise InputError(f"{path} holds no text. Give a file with some.")
    if settings.limit is None and len(text) > MAX_CHARACTERS:
        raise _too_long()
    return text


def _too_long() -> InputError:
    return InputError(f"fidelity takes from 1 to {MAX_TOKENS:,} tokens. Give another text, or a lower --limit.")


def _estimated_tokens(text: str, tokenizer: Tokenizer) -> float:
    """From a hundred pieces, since a tokenizer takes a kilobyte and a few microseconds for each token."""
    pieces = [text[start : start + 500] for start in range(0, len(text), max(len(text) // 100, 500))]
    tokens = sum(len(tokenizer.encode(piece, add_special_tokens=False)) for piece in pieces)
    return tokens * len(text) / max(sum(map(len, pieces)), 1)


def make_windows(text: str, tokenizer: Tokenizer, size: int, limit: int | None) -> list[list[int]]:
    """Consecutive windows of `size` tokens. Each starts with BOS if the tokenizer adds one."""
    prefix = added_prefix(tokenizer)
    step = size - len(prefix)
    wanted = min(limit * step, MAX_TOKENS + 1) if limit else MAX_TOKENS + 1
    if wanted > MAX_TOKENS and _estimated_tokens(text, tokenizer) > 1.1 * MAX_TOKENS:
        raise _too_long()
    tokens = leading_tokens(text, tokenizer, wanted)
    if not tokens or len(tokens) > MAX_TOKENS:
        raise _too_long()
    return [prefix + tokens[start : start + step] for start in range(0, len(tokens), step)]


def window_size(engine: Engine, context: int | None) -> int:
    return context or min(WINDOW_TOKENS, engine.max_context or WINDOW_TOKENS)


def all_positions(engine: Engine) -> Hidden:
    return lambda windows: engine.hidden(windows, [len(window) for window in windows])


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


def score_fidelity(
    engine: Engine, reference: Engine, text: str, settings: EvalSettings, context: int | None
) -> TaskScores:
    return summarize([window_divergences(engine, reference, text, settings, context, all_positions(reference), (0, 1))])


def window_divergences(
    engine: Engine,
    reference: Engine,
    text: str,
    settings: EvalSettings,
    context: int | None,
    reference_hidden: Hidden,
    shard: tuple[int, int],
) -> Divergences:
    """For the i-th of n parts of the windows. `reference_hidden` may answer from a cache."""
    if engine.vocabulary != reference.vocabulary:
        raise InputError(
            f"{engine.label} has {engine.vocabulary} tokens and {reference.label} has {reference.vocabulary}, "
            "so fidelity can't compare them. Give models that share a vocabulary."
        )
    windows = make_windows(text, reference.tokenizer, window_size(reference, context), settings.limit)
    windows = windows[len(windows) * shard[0] // shard[1] : len(windows) * (shard[0] + 1) // shard[1]]
    lengths = np.array([len(window) for window in windows], int)
    pieces = [(np.empty(0), np.empty(0, bool))]
    with progress(FIDELITY, lengths.sum()) as advance:
        for batch in by_length(lengths.tolist(), settings.batch_size):  # in order: only the last can be short
            some = [windows[index] for index in batch]
            expected = reference_hidden(some)
            actual = all_positions(engine)(some)
            for chunk in logit_chunks(len(actual), engine.vocabulary):
                pieces.append(divergences(engine.logits(actual[chunk]), reference.logits(expected[chunk])))
                advance(chunk.stop - chunk.start)
    kl, agree = (np.concatenate(column).astype(np.float64) for column in zip(*pieces, strict=True))
    return kl, agree, lengths.astype(np.float64)


def summarize(shards: Sequence[Divergences]) -> TaskScores:
    return _summarize(*(np.concatenate(column) for column in zip(*shards, strict=True)))


def reference_fidelity(like: TaskScores) -> TaskScores:
    """The float model's own scores on the same windows: by definition, it never diverges from itself."""
    samples = like.metrics["kl"].samples
    assert samples is not None
    tokens = int(samples.weights.sum())
    return _summarize(np.zeros(tokens), np.ones(tokens), samples.weights)


def _summarize(kl: NDArray[np.float64], agree: NDArray[np.float64], lengths: NDArray[np.float64]) -> TaskScores:
    starts = (np.cumsum(lengths) - lengths).astype(int)
    metrics = {
        "kl": Metric.of(Samples(np.add.reduceat(kl, starts), lengths), higher_is_better=False),
        "kl_p99": Metric(float(np.quantile(kl, 0.99)), None, higher_is_better=False, tail=Tail.of(kl, lengths, 0.01)),
        "top1": Metric.of(Samples(np.add.reduceat(agree, starts), lengths), higher_is_better=True),
    }
    return TaskScores(len(lengths), metrics)
