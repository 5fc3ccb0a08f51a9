"""Runs any number of sequences through a decoder, in steps. They may join and leave between any two."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from woqtool.engine.interface import Tokens
from woqtool.engine.sampling import Sampling


class KvCache(Protocol):
    is_long: bool

    @property
    def length(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    def can_truncate(self, length: int) -> bool: ...
    def truncate(self, length: int) -> None: ...


Segment = tuple[KvCache, Tokens, int]  # a cache, its new tokens, and how many of the last give outputs


@dataclass(eq=False)
class Sequence:
    """One that is scored ends after one step, with its `hidden`. One that has a `sampling` gains a token in each."""

    tokens: list[int]
    scored: int = 1  # how many of its last positions give outputs
    cache: KvCache | None = None  # of a start of `tokens`
    hidden: NDArray[np.float32] = field(init=False, repr=False)
    sampling: Sampling | None = None
    random: Any = None
    max_new_tokens: int = 0
    done: Callable[[Tokens], bool] = lambda _: False
    new_tokens: list[int] = field(default_factory=list)

    @property
    def longest(self) -> int:
        """The most positions that its cache can come to hold. The last new token is never fed back."""
        return len(self.tokens) + max(self.max_new_tokens - len(self.new_tokens) - 1, 0)

    def choose(self, logits: NDArray[np.float32]) -> int:
        assert self.sampling is not None
        return self.sampling.choose(logits, self.tokens, self.random)


class Backend(Protocol):
    def is_long(self, longest: int) -> bool:
        """LongRoPE turns all of a sequence otherwise if it can grow past the length that the model first had."""

    def new_cache(self, needed: int, longest: int, start: KvCache | None) -> KvCache:
        """With room for at least `needed` positions, and a copy of `start`."""

    def forward(self, segments: list[Segment]) -> NDArray[np.float32]:
        """The head's input at each position that gives outputs."""

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[int]: ...


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence, like: Sequence | None = None) -> Sequence:
        """What it has in common with `like`, which has been run, is not computed again if that cache can go back."""
        if like is not None and like.cache is not None:
            pairs = zip(like.tokens[: like.cache.length], sequence.tokens[: -sequence.scored], strict=False)
            shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            if like.cache.can_truncate(shared) and like.cache.is_long == self._backend.is_long(sequence.longest):
                needed = max(len(sequence.tokens), like.cache.length)
                sequence.cache = self._backend.new_cache(needed, max(needed, sequence.longest), like.cache)
                sequence.cache.truncate(shared)
        self.running.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.cache = None

    def step(self) -> list[Sequence]:
        """Feeds each sequence the tokens that its cache lacks. Returns those that have ended, with their caches."""
        scoring = [sequence for sequence in self.running if sequence.sampling is None]
        writing = [sequence for sequence in self.running if sequence.sampling is not None]
        ended = list(scoring)
        if scoring:
            hidden = self._backend.forward(list(map(self._segment, scoring)))
            ends = np.cumsum([sequence.scored for sequence in scoring])
            for sequence, rows in zip(scoring, np.split(hidden, ends[:-1]), strict=True):
                sequence.hidden = rows
        tokens = self._backend.next_tokens(list(map(self._segment, writing)), writing) if writing else []
        for sequence, token in zip(writing, tokens, strict=True):
            sequence.tokens.append(token)
            sequence.new_tokens.append(token)
            if sequence.done(sequence.new_tokens) or len(sequence.new_tokens) == sequence.max_new_tokens:
                ended.append(sequence)
        self.running = [sequence for sequence in self.running if sequence not in ended]
        return ended

    def _segment(self, sequence: Sequence) -> Segment:
        if sequence.cache is None or sequence.cache.capacity < len(sequence.tokens):
            sequence.cache = self._backend.new_cache(len(sequence.tokens), sequence.longest, sequence.cache)
            sequence.cache.is_long = self._backend.is_long(sequence.longest)
        return sequence.cache, sequence.tokens[sequence.cache.length :], sequence.scored
