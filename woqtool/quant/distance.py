"""Measures a stored weight's error against its source, and the error that rounding to its grid would explain."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.quant.grid import Floats, Grid

# Every method leaves a weight at least this cosine similarity to its source, and a `gain` within this factor of 1.
LEAST_COSINE = 0.5
MOST_GAIN = 1.6


def energy(values: NDArray[Any]) -> float:
    """Returns the sum of squares. It is infinite if any value is NaN, so that it exceeds every bound."""
    total = float(np.square(values, dtype=np.float64).sum())
    return math.inf if math.isnan(total) else total


@dataclass
class Distance:
    """Sums over a weight and its source, accumulated by chunks of rows. `source` to `explained` are sums of squares."""

    grid: Grid
    source: float = 0
    stored: float = 0
    error: float = 0
    explained: float = 0  # the error that plain rounding is expected to leave
    strays: int = 0  # the number of groups whose error exceeds what plain rounding can cause
    worst: float = 0  # the largest of `Tolerance.errors`
    lost_rows: int = 0  # the number of large rows whose dot product with the source's row is not positive

    def add(self, source: Floats, stored: Floats, error: Floats | None = None) -> None:
        """Adds some rows. A caller that knows part of the difference to be intended passes the rest as `error`."""
        error = stored - source if error is None else error
        tolerance = self.grid.tolerance(source, error)
        self.source += energy(source)
        self.stored += energy(stored)
        self.error += energy(error)
        self.explained += tolerance.squared_error
        self.strays += int((~(tolerance.errors <= tolerance.bounds)).sum())
        self.worst = max(self.worst, float(np.nan_to_num(tolerance.errors.max(initial=0), nan=np.inf)))
        sizes, overlaps = (np.einsum("...k,...k->...", source, values) for values in (source, stored))
        is_sizeable = sizes > max(sizes.mean() / 4, source.shape[-1] * self.grid.least_weight**2)
        self.lost_rows += int(((overlaps <= 0) & is_sizeable).sum())

    @property
    def relative(self) -> float:
        """The error's norm divided by the source's norm."""
        return math.sqrt(self.error / (self.source or 1))

    @property
    def gain(self) -> float:
        """The least-squares factor g in stored = g * source."""
        return (self.source + self.stored - self.error) / 2 / self.source if self.source else 1

    @property
    def is_related(self) -> bool:
        """Whether the cosine similarity of the stored values to the source is at least LEAST_COSINE."""
        return self.gain * self.source >= LEAST_COSINE * math.sqrt(self.source * self.stored)

    @property
    def keeps_source(self) -> bool:
        """Whether the stored values are roughly the source, at about its scale, plus an error. Every method meets this,
        though at 2 bits, compensating for earlier layers can make the error as large as the weight."""
        return self.is_related and 1 / MOST_GAIN < self.gain < MOST_GAIN
