"""GPTQ's error feedback: how the columns that are rounded later make up for one column's error."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from woqtool.quant import grid
from woqtool.sources.tensors import to_numpy


@dataclass(frozen=True)
class Feedback:
    hessian: Tensor  # [k, k]
    order: Tensor  # the columns in the order that they are rounded
    shares: Tensor  # [k, k], in that order: the share of each earlier column's error that a column takes on
    pivots: Tensor  # the cost of each column's squared error, once the later columns have made up for it

    @cached_property
    def arrays(self) -> grid.Feedback:
        """The same four fields as NumPy arrays, for native code."""
        parts = (self.hessian, self.order.int(), self.shares, self.pivots)
        return grid.Feedback(*(to_numpy(part.cpu()) for part in parts))

    def runs(self, size: int) -> Iterator[tuple[int, slice]]:
        """Yields each group's number and its slice of the order, which must keep groups of `size` columns whole."""
        order, start = self.order.cpu(), 0
        while start < len(order):
            group = int(order[start]) // size
            stop = start + min(size, len(order) - group * size)
            yield group, slice(start, stop)
            start = stop
