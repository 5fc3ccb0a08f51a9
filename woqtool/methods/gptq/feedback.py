"""How one column's error is made up for by the columns that are rounded after it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from woqtool.quant import grid
from woqtool.sources.tensors import to_numpy


@dataclass(frozen=True)
class Feedback:
    hessian: Tensor  # [k, k]
    order: Tensor  # of rounding
    shares: Tensor  # [k, k] in that order: of each earlier error, for each column
    pivots: Tensor  # what is left of each column's error then

    @cached_property
    def arrays(self) -> grid.Feedback:
        """Those four, for native code."""
        parts = (self.hessian, self.order.int(), self.shares, self.pivots)
        return grid.Feedback(*(to_numpy(part.cpu()) for part in parts))

    def runs(self, size: int) -> Iterator[tuple[int, slice]]:
        """Each group of that size, and its steps in an order that keeps such groups together."""
        order, start = self.order.cpu(), 0
        while start < len(order):
            group = int(order[start]) // size
            stop = start + min(size, len(order) - group * size)
            yield group, slice(start, stop)
            start = stop
