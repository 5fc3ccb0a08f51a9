"""A sequence's KV cache, and the caches that are kept so that a later sequence need not compute its start again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from woqtool.engine.interface import Tokens

LEAST_SHARED = 16
MOST_COPIED = 100  # positions, for each one that is spared: computing one costs about as much as that


class KvCache(Protocol):
    is_long: bool

    @property
    def length(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    def can_truncate(self, length: int) -> bool: ...
    def truncate(self, length: int) -> None: ...


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: Tokens  # the cache holds a start of them
    cache: KvCache

    def shared(self, tokens: Tokens) -> int:
        count = min(self.cache.length, len(tokens))
        differences = np.flatnonzero(np.not_equal(self.tokens[:count], tokens[:count]))
        return int(differences[0]) if len(differences) else count

    def reusable(self, tokens: Tokens, is_long: bool) -> int:
        """How many positions a copy of the cache could keep."""
        shared = self.shared(tokens)
        return shared if self.cache.can_truncate(shared) and self.cache.is_long == is_long else 0


class PrefixCache:
    def __init__(self, most: int) -> None:
        self._most = most
        self.prefixes: list[Prefix] = []  # from the least recently used

    def nearest(self, tokens: Tokens, is_long: bool, others: Iterable[Prefix]) -> Prefix | None:
        """The one that spares the most, of these and the `others`."""
        spared = {prefix: prefix.reusable(tokens, is_long) for prefix in (*self.prefixes, *others)}
        worthwhile = [x for x, count in spared.items() if count >= max(LEAST_SHARED, x.cache.length / MOST_COPIED)]
        best = max(worthwhile, key=spared.__getitem__, default=None)
        self.prefixes = sorted(self.prefixes, key=lambda prefix: prefix is best)
        return best

    def keep(self, new: Prefix) -> None:
        """It replaces those that it can stand in for."""

        def is_covered(old: Prefix) -> bool:
            return new.reusable(old.tokens[: old.cache.length], old.cache.is_long) == old.cache.length

        if new.cache.length >= LEAST_SHARED:
            self.prefixes = [*(old for old in self.prefixes if not is_covered(old)), new][-self._most :]

    def drop_oldest(self) -> None:
        del self.prefixes[0]
