"""The base of the engines that are other programs, which give no access to a model's hidden states."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.tokenization.interface import Tokens, require_known

# Every engine records these beside a result. Another program chooses most of them for itself, so they may be None.
RUNTIME_KEYS = ("engine", "engine_version", "device", "isa", "compute", "head_compute", "threads")


class OutsideEngine:
    """`hidden` only notes the positions. The model runs when their logits are asked for, a few rows at a time."""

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
