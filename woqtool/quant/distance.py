"""How far a stored weight is from its source, beside how far its grid explains."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.quant.grid import Floats, Grid

# No method leaves a weight at a smaller cosine to its source, or with the source scaled up or down by more than this.
LEAST_COSINE = 0.5
MOST_GAIN = 1.6


def energy(values: NDArray[Any]) -> float:
    """Returns the sum of squares. It is infinite if any value is NaN, so that it exceeds every bound."""
    total = float(np.square(values, dtype=np.float64).sum())
    return math.inf if math.isnan(total) else total


@dataclass
class Distance:
    """Sums over a weight and its source, added a run of rows at a time. The first four are sums of squares."""

    grid: Grid
    source: float = 0
    stored: float = 0
    error: float = 0
    explained: float = 0  # the error that plain rounding is expected to leave
    strays: int = 0  # the groups whose error is beyond the reach of plain rounding
    worst: float = 0  # the largest error of a group, in the grid's own measure
    lost_rows: int = 0  # the sizeable rows that point away from the source's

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
        """The norm of the error, over that of the source."""
        return math.sqrt(self.error / (self.source or 1))

    @property
    def gain(self) -> float:
        """The multiple of the source that is closest to the stored values."""
        return (self.source + self.stored - self.error) / 2 / self.source if self.source else 1

    @property
    def is_related(self) -> bool:
        """Whether the stored values point roughly the source's way."""
        return self.gain * self.source >= LEAST_COSINE * math.sqrt(self.source * self.stored)

    @property
    def keeps_source(self) -> bool:
        """Whether the source is still in the stored values, at about its own size.

        That holds for every method, though at 2 bits making up for earlier layers can move a weight by its whole size.
        """
        return self.is_related and 1 / MOST_GAIN < self.gain < MOST_GAIN
