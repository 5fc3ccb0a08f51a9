"""Running estimates of what a guess is worth, and of what checking it costs on this machine."""

from collections.abc import Sequence

import numpy as np

PRIOR_TRIALS = 3
TRIAL_MEMORY = 0.97  # What is known of a sequence's guesses fades by this in each step, back towards the prior.
STEP_MEMORY = 0.97
OVERLAP = 4  # The higher this power, the nearer a step's time is to the longer of its reading and its arithmetic.
PRIOR_FREE_ROWS = 6  # Until steps are timed, reading the weights is taken to cost as much as this many rows.
PRIOR_SPREAD = 200  # That belief counts as much as timed steps whose loads have this sum of squared deviations.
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
    """The time of a step of decoding, by its rows, fitted to the latest steps.

    Reading the weights and multiplying them overlap, so the first few rows are almost free. So the time's power
    of OVERLAP is taken as a straight line in the load, which is that power of the rows.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._steps = self._loads = self._load_squares = self._times = self._products = 0.0

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, rows: int, seconds: float) -> None:
        weight = 1.0
        if self and (expected := self.of(rows)):
            seconds = min(seconds, MOST_SURPRISE * expected)
            weight = (self.of(1) / expected) ** OVERLAP  # Otherwise the noise of long steps would hide the short ones.
        load, time = rows**OVERLAP, seconds**OVERLAP
        self._steps = STEP_MEMORY * self._steps + weight
        self._loads = STEP_MEMORY * self._loads + weight * load
        self._load_squares = STEP_MEMORY * self._load_squares + weight * load * load
        self._times = STEP_MEMORY * self._times + weight * time
        self._products = STEP_MEMORY * self._products + weight * load * time

    def of(self, rows: int) -> float:
        load, time = self._loads / self._steps, self._times / self._steps
        prior = time / (load + PRIOR_FREE_ROWS**OVERLAP)
        spread, covariance = self._load_squares - load * self._loads, self._products - load * self._times
        slope = min(max((covariance + PRIOR_SPREAD * prior) / (spread + PRIOR_SPREAD), prior / 4), time / load)
        return (max(time - slope * load, 0) + slope * rows**OVERLAP) ** (1 / OVERLAP)

    def of_one_more(self, rows: int) -> float:
        """Returns the time that another row adds to a step of so many."""
        return self.of(rows + 1) - self.of(rows)
