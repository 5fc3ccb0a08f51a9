"""Running estimates of what a guess is worth, and of what checking it costs on this machine."""

from collections.abc import Sequence

import numpy as np

PRIOR_TRIALS = 3
TRIAL_MEMORY = 0.97  # What is known of a sequence's guesses fades by this in each step, back towards the prior.
STEP_MEMORY = 0.97
PRIOR_FREE_ROWS = 6  # Until steps are timed, reading the weights is taken to cost as much as this many rows.
PRIOR_SPREAD = 2  # That belief counts as much as timed steps whose rows have this sum of squared deviations.
MOST_SURPRISE = 1.5  # A step that takes longer than this multiple of its estimate was probably interrupted.


class Odds:
    """How often each kind of guess has lately been right, given that the guesses before it were."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._right, self._tried = np.zeros((2, len(priors)))

    def of(self, kind: int) -> float:
        return float((self._right[kind] + PRIOR_TRIALS * self._priors[kind]) / (self._tried[kind] + PRIOR_TRIALS))

    def add(self, kind: int, is_right: bool) -> None:
        self._right[kind] += is_right
        self._tried[kind] += 1

    def fade(self) -> None:
        self._right *= TRIAL_MEMORY
        self._tried *= TRIAL_MEMORY


class StepTimes:
    """The time of a step of decoding, as a straight line in its rows, fitted to the latest steps."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._steps = self._rows = self._squares = self._seconds = self._products = 0.0

    def __bool__(self) -> bool:
        return self._steps > 0

    def add(self, rows: int, seconds: float) -> None:
        seconds = min(seconds, MOST_SURPRISE * self.of(rows)) if self else seconds
        self._steps = STEP_MEMORY * self._steps + 1
        self._rows = STEP_MEMORY * self._rows + rows
        self._squares = STEP_MEMORY * self._squares + rows * rows
        self._seconds = STEP_MEMORY * self._seconds + seconds
        self._products = STEP_MEMORY * self._products + rows * seconds

    @property
    def per_row(self) -> float:
        rows, seconds = self._rows / self._steps, self._seconds / self._steps
        prior = seconds / (rows + PRIOR_FREE_ROWS)
        spread, covariance = self._squares - rows * self._rows, self._products - rows * self._seconds
        return min(max((covariance + PRIOR_SPREAD * prior) / (spread + PRIOR_SPREAD), prior / 4), seconds / rows)

    def of(self, rows: int) -> float:
        return self._seconds / self._steps + self.per_row * (rows - self._rows / self._steps)
