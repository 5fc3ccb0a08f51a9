"""The prefix cache, which spares a later sequence from computing a prefix again."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from woqtool._native import KvCache
from woqtool.tokenization.interface import Tokens

LEAST_SHARED = 16  # A shorter prefix is neither kept nor reused.
MOST_COPIED = 100  # Computing one position costs about as much as copying this many.


@dataclass(frozen=True)
class Sharing:
    """The limits on which prefixes a sequence may share with others in the cache.

    Work that is skipped shows in a reply's time and usage. If any common prefix were skipped, one client could read
    another's prompt by guessing a token at a time. So two sequences share only up to a point that ends a whole message
    in both of them.
    """

    scope: Hashable = None  # Sequences of different scopes share nothing.
    ends: tuple[int, ...] | None = None  # where each message ends, then the prompt's length; None allows any prefix
    opens_answer: bool = False  # whether only the template's own text follows the last message
    answer_end: int = 0  # the length of the sequence with its stop token, once it has written one

    def allowed(self, shared: int, later: "Sharing") -> int:
        """Returns how many of the `shared` tokens a later sequence may take from this one."""
        if self.scope != later.scope:
            return 0
        if self.ends is None or later.ends is None:
            return shared
        if 0 < self.answer_end <= shared:
            return self.answer_end
        common = max((end for end in set(self.ends).intersection(later.ends) if end <= shared), default=0)
        has_all_messages = self.opens_answer and self.ends[-2:-1] == (common,)
        return self.ends[-1] if has_all_messages and self.ends[-1] <= shared else common


@dataclass(frozen=True, eq=False)
class Prefix:
    tokens: Tokens  # The cache holds a prefix of these.
    cache: KvCache
    sharing: Sharing = Sharing()
    draft_cache: KvCache | None = None  # a draft model's, which also holds a prefix of the tokens

    def reusable(self, tokens: Tokens, most: int, is_long: bool, sharing: Sharing) -> int:
        """Returns how many positions, up to `most`, a copy of the cache could keep for a sequence of these tokens."""
        count = min(len(self.tokens), len(tokens))
        differences = np.flatnonzero(np.not_equal(self.tokens[:count], tokens[:count]))
        shared = int(differences[0]) if len(differences) else count
        kept = min(self.sharing.allowed(shared, sharing), self.cache.length, most)
        return kept if self.cache.can_truncate(kept) and self.cache.is_long == is_long else 0


class PrefixCache:
    def __init__(self, most: int) -> None:
        self._most = most
        self.prefixes: list[Prefix] = []  # ordered from the least to the most recently used

    def nearest(self, reusable: Callable[[Prefix], int], others: Iterable[Prefix]) -> Prefix | None:
        """Returns the prefix that spares the most positions, of those kept and `others`, if any is worth copying."""
        spared = {prefix: reusable(prefix) for prefix in (*self.prefixes, *others)}
        worthwhile = [x for x, count in spared.items() if count >= max(LEAST_SHARED, x.cache.length / MOST_COPIED)]
        best = max(worthwhile, key=spared.__getitem__, default=None)
        self.prefixes = sorted(self.prefixes, key=lambda prefix: prefix is best)
        return best

    def keep(self, new: Prefix) -> None:
        """Adds a prefix, and drops the older ones that it can stand in for."""

        def is_covered(old: Prefix) -> bool:
            length = old.cache.length
            taken = old.reusable(new.tokens, new.cache.length, new.cache.is_long, new.sharing)
            return taken == length and new.cache.can_truncate(length)

        if new.cache.length >= LEAST_SHARED:
            self.prefixes = [*(old for old in self.prefixes if not is_covered(old)), new][-self._most :]
