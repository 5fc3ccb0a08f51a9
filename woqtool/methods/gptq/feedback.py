"""GPTQ's error feedback, on the solver's device."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from woqtool.quant import grid
from woqtool.sources.tensors import to_numpy


@dataclass(frozen=True)
class Feedback:
    """The fields of `grid.Feedback`, which explains them, as torch tensors."""

    hessian: Tensor
    order: Tensor
    shares: Tensor
    pivots: Tensor

    @cached_property
    def arrays(self) -> grid.Feedback:
        """The same four fields as NumPy arrays, for native code."""
        parts = (self.hessian, self.order.int(), self.shares, self.pivots)
        return grid.Feedback(*(to_numpy(part.cpu()) for part in parts))
