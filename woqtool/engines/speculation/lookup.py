"""Guesses from a sequence's own tokens: whatever followed the last few where they occurred before."""

import numpy as np

from woqtool.tokenization.interface import Tokens

LONGEST_MATCH = 12
NEAR = 32  # A text that is being copied with changes goes on within this many tokens of where it was left.


class Lookup:
    def __init__(self) -> None:
        self._tokens = np.empty(0, np.int32)
        self._copied_to = 0  # the position after the latest long match

    def guess(self, tokens: Tokens, most: int) -> tuple[list[int], int]:
        """Returns up to `most` tokens that may come next, and the length of the match that they followed. Each call's
        `tokens` must continue the last call's."""
        known = self._tokens = np.append(self._tokens, np.array(tokens[len(self._tokens) :], np.int32))
        starts, length = np.flatnonzero(known[:-1] == known[-1]) + 1, 1
        if not len(starts):
            return [], 0
        while length < min(LONGEST_MATCH, len(known) - 1):
            longer = starts[starts > length]
            if not len(longer := longer[known[longer - length - 1] == known[-length - 1]]):
                break
            starts, length = longer, length + 1
        near = starts[(self._copied_to <= starts) & (starts < self._copied_to + NEAR)]
        start = int(near[0] if len(near) else starts[-1])
        if length >= LONGEST_MATCH // 2:
            self._copied_to = start
        return np.resize(known[start : start + most], most).tolist(), length  # A match that reaches the end repeats.
