"""Runs any number of sequences through a decoder, in steps. They may join and leave between any two."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from woqtool.engines.kv_cache import KvCache, Prefix, PrefixCache, Sharing
from woqtool.engines.sampling import Sampling
from woqtool.tokenization.interface import Tokens

# A template may write the opening of an answer otherwise once that is history. No opening has more tokens than this.
OPENING_TOKENS = 16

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
    # For one that samples: it is given the head's input at each position of the prompt but the last, in order.
    on_prompt: Callable[[NDArray[np.float32]], None] | None = None
    sharing: Sharing = field(default_factory=Sharing)

    @property
    def cached(self) -> int:
        return self.cache.length if self.cache else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def longest(self) -> int:
        """The most positions that its cache can come to hold. The last new token is never fed back."""
        return len(self.tokens) + max(self.max_new_tokens - len(self.new_tokens) - 1, 0)

    @property
    def takes_likeliest(self) -> bool:
        """Then `choose` need not be asked."""
        return self.sampling is not None and self.sampling.is_greedy

    def choose(self, logits: NDArray[np.float32]) -> int:
        assert self.sampling is not None
        return self.sampling.choose(logits, self.tokens, self.random)


class Backend(Protocol):
    can_rewind: bool  # whether a cache can always be truncated

    def is_long(self, length: int) -> bool:
        """Whether a sequence of this length uses LongRoPE's long factors."""

    def new_cache(self, needed: int, longest: int, start: KvCache | None) -> KvCache:
        """With room for at least `needed` positions, and a copy of `start`."""

    def forward(self, segments: list[Segment]) -> NDArray[np.float32]:
        """The head's input at each position that gives outputs."""

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[int]:
        """One for each segment that gives an output, whose `sequences` these are."""


class Scheduler:
    def __init__(self, backend: Backend, prefixes: PrefixCache | None = None) -> None:
        """Sequences that sample start from the `prefixes`, and leave their caches there."""
        self._backend, self._prefixes = backend, prefixes
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence, like: Sequence | None = None) -> Sequence:
        """What it has in common with `like`, which has been run, is not computed again if that cache can go back."""
        most, is_long = len(sequence.tokens) - sequence.scored, self._backend.is_long(len(sequence.tokens))

        def reusable(prefix: Prefix) -> int:
            return prefix.reusable(sequence.tokens, most, is_long, sequence.sharing)

        prefix = Prefix(like.tokens, like.cache) if like and like.cache else None
        if self._prefixes is not None and sequence.on_prompt is None:
            busy = (Prefix(other.tokens, other.cache, other.sharing) for other in self.running if other.cache)
            prefix = prefix or self._prefixes.nearest(reusable, busy)
        if prefix and (shared := reusable(prefix)):
            needed = max(len(sequence.tokens), prefix.cache.length)
            sequence.cache = self._backend.new_cache(needed, max(needed, sequence.longest), prefix.cache)
            sequence.cache.truncate(shared)
        self.running.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._keep(sequence)
        sequence.cache = None

    def step(self, budget: int = sys.maxsize) -> list[Sequence]:
        """Feeds each sequence tokens that its cache lacks. Returns those that have ended, with their caches.

        Prompts share a `budget` of tokens, in the order of their coming, so that none holds up those that write.
        """
        self._restart_outgrown()
        scoring = [sequence for sequence in self.running if sequence.sampling is None]
        ends = self._plan([sequence for sequence in self.running if sequence.sampling is not None], budget)
        self._score(scoring, {sequence: end for sequence, end in ends.items() if sequence.on_prompt})
        writing = [sequence for sequence, end in ends.items() if end == len(sequence.tokens)]
        segments = [
            self._segment(sequence, end, wanted=int(end == len(sequence.tokens)))
            for sequence, end in ends.items()
            if end > sequence.cached
        ]
        tokens = self._backend.next_tokens(segments, writing) if segments else []
        ended = list(scoring)
        for sequence, token in zip(writing, tokens, strict=True):
            sequence.tokens.append(token)
            sequence.new_tokens.append(token)
            if sequence.done(sequence.new_tokens) or len(sequence.new_tokens) == sequence.max_new_tokens:
                ended.append(sequence)
        for sequence in ends:
            if sequence in ended:
                self._keep(sequence)
            elif sequence.cached == self._pause(sequence):
                self._keep(sequence, as_copy=True)
        self.running = [sequence for sequence in self.running if sequence not in ended]
        return ended

    def _restart_outgrown(self) -> None:
        """Has a sequence read again with LongRoPE's long factors once it passes the short context."""
        for sequence in self.running:
            if sequence.cache and sequence.cache.is_long != self._backend.is_long(len(sequence.tokens)):
                sequence.cache, sequence.on_prompt = None, None

    def _plan(self, sequences: list[Sequence], budget: int) -> dict[Sequence, int]:
        """Returns the position up to which this step reads each sequence."""
        ends = {
            sequence: len(sequence.tokens) for sequence in sequences if sequence.new_tokens and sequence.pending == 1
        }
        budget = max(budget - len(ends), budget // 2)
        for sequence in sequences:
            if sequence not in ends and budget > 0:
                pause = self._pause(sequence)
                ends[sequence] = min(
                    pause if pause > sequence.cached else len(sequence.tokens), sequence.cached + budget
                )
                budget -= ends[sequence] - sequence.cached
        return ends

    def _pause(self, sequence: Sequence) -> int:
        """Where a cache that can't go back is copied for the conversation's next turn, or -1."""
        if self._prefixes is None or self._backend.can_rewind or sequence.new_tokens or sequence.on_prompt:
            return -1
        return len(sequence.tokens) - OPENING_TOKENS

    def _score(self, scoring: list[Sequence], watched: dict[Sequence, int]) -> None:
        segments = {sequence: self._segment(sequence, len(sequence.tokens), sequence.scored) for sequence in scoring}
        for sequence, planned in watched.items():
            if (end := min(planned, len(sequence.tokens) - 1)) > sequence.cached:
                segments[sequence] = self._segment(sequence, end, end - sequence.cached)
        if segments:
            hidden = self._backend.forward(list(segments.values()))
            ends = np.cumsum([wanted for _, _, wanted in segments.values()])
            for sequence, rows in zip(segments, np.split(hidden, ends[:-1]), strict=True):
                if sequence.on_prompt:
                    sequence.on_prompt(rows)
                else:
                    sequence.hidden = rows

    def _keep(self, sequence: Sequence, as_copy: bool = False) -> None:
        if self._prefixes is not None and (cache := sequence.cache) is not None:
            cache = self._backend.new_cache(cache.length, cache.length, cache) if as_copy else cache
            self._prefixes.keep(Prefix(list(sequence.tokens), cache, sequence.sharing))

    def _segment(self, sequence: Sequence, end: int, wanted: int) -> Segment:
        if sequence.cache is None or sequence.cache.capacity < len(sequence.tokens):
            sequence.cache = self._backend.new_cache(len(sequence.tokens), sequence.longest, sequence.cache)
            sequence.cache.is_long = self._backend.is_long(len(sequence.tokens))
        return sequence.cache, sequence.tokens[sequence.cache.length : end], wanted
