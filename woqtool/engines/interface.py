"""The `Engine` protocol, which is what scoring and generation need of a model, and the parts that engines share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from woqtool.engines.kv_cache import PrefixCache
from woqtool.engines.sampling import Sampling
from woqtool.engines.speculation.speculator import Speculator
from woqtool.quant.grid import Floats
from woqtool.tokenization.interface import Tokenizer, Tokens, require_known

# Every engine records these beside a result. For llama.cpp or a server, those that woq doesn't know are None.
RUNTIME_KEYS = ("engine", "engine_version", "device", "isa", "compute", "head_compute", "threads")

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    # `done` is called after each token, with the prompt's index and its new tokens. Nothing else ends a sequence early.
    done: Callable[[int, Tokens], bool]
    sampling: Mapping[str, Any] = field(default_factory=lambda: Sampling().to_transformers())  # transformers' keywords
    seed: int = 0
    prefixes: PrefixCache | None = None  # KV caches of earlier calls, which an engine may reuse and add to
    speculator: Speculator | None = field(default_factory=Speculator)  # It changes the speed, and never the tokens.

    def random(self, place: int) -> np.random.Generator:
        """Returns a prompt's own random generator, so that its tokens don't depend on the rest of the batch."""
        return np.random.default_rng([self.seed, place])


class Engine(Protocol):
    """A loaded model. Its head runs separately, so that logits are made only where scored, a few rows at a time."""

    label: str
    vocabulary: int
    max_context: int | None
    runtime: dict[str, Any]  # the facts to record beside a result

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def stop_tokens(self) -> frozenset[int]: ...

    def hidden(self, sequences: Sequence[Tokens], scored: Sequence[int]) -> NDArray[Any]:
        """Returns the head's input, or a stand-in for it, at the last scored[i] positions of each sequence in turn."""

    def logits(self, hidden: Floats) -> Floats: ...

    def score(self, hidden: Floats, rows: Indices, tokens: Indices) -> tuple[Floats, Indices]:
        """Returns, for each i, the log-probability of tokens[i] after hidden[rows[i]] and the likeliest token there."""

    def generate(self, prompts: Sequence[Tokens], decoding: Decoding) -> list[list[int]]:
        """Returns the new tokens of each prompt."""


def greedy_tokens(engine: Engine, prompts: Sequence[Tokens], most_tokens: int) -> list[list[int]]:
    return engine.generate(prompts, Decoding(most_tokens, lambda _, tokens: tokens[-1] in engine.stop_tokens))


def to_log_probabilities(logits: Floats) -> Floats:
    """Applies log-softmax in place, a row at a time so that each row stays in the CPU's cache."""
    with np.errstate(invalid="ignore"):
        for row in logits:
            row -= row.max()
            row -= np.log(np.exp(row).sum())
    return logits


class HostScoring:
    """Implements `Engine.score` for an engine whose logits are in the host's memory."""

    def score(self: Any, hidden: NDArray[Any], rows: Indices, tokens: Indices) -> tuple[Floats, Indices]:
        logits = self.logits(hidden)
        best = logits.argmax(axis=1)
        return to_log_probabilities(logits)[rows, tokens], best[rows]


class OutsideEngine:
    """The base of the engines that are other programs, which give no access to a model's hidden states. `hidden` only
    notes the positions, and the model runs when their logits are asked for, a few rows at a time."""

    label: str
    vocabulary: int

    def hidden(self, sequences: Sequence[Tokens], scored: Sequence[int]) -> NDArray[Any]:
        positions = []
        for sequence, count in zip(sequences, scored, strict=True):
            tokens = (*sequence,)
            require_known(max(tokens), self.vocabulary, self.label)
            positions += [(tokens, position) for position in range(len(tokens) - count, len(tokens))]
        return np.fromiter(positions, object, len(positions))


def spans(hidden: NDArray[Any]) -> Iterator[tuple[tuple[int, ...], range]]:
    """Yields each sequence that these rows of `OutsideEngine.hidden` refer to, with the positions that they name."""
    for _, rows in groupby(hidden, key=lambda row: id(row[0])):
        (tokens, first), *rest = rows
        yield tokens, range(first, first + 1 + len(rest))
