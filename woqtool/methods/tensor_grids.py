"""Groups, stored scales and error feedback, for the methods that hold weights as torch tensors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from woqtool.quant import grid
from woqtool.sources.tensors import to_numpy

SCALE_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Feedback:
    """The fields of `grid.Feedback`, which explains them, as torch tensors."""

    hessian: Tensor
    order: Tensor
    shares: Tensor
    pivots: Tensor

    @cached_property
    def arrays(self) -> grid.Feedback:
        """The fields as NumPy arrays, for native code."""
        parts = (self.hessian, self.order.int(), self.shares, self.pivots)
        return grid.Feedback(*(to_numpy(part.cpu()) for part in parts))


def grouped(values: Tensor, size: int) -> Tensor:
    """Returns [n, k] as [n, groups, size], with zeros past the end of a short last group."""
    padding = -values.shape[1] % size
    return (functional.pad(values, (0, padding)) if padding else values).reshape(len(values), -1, size)


def storable(scales: Tensor, scale_dtype: str) -> Tensor:
    """Returns the scales rounded as the file will store them. No scale is rounded to zero."""
    dtype = SCALE_TYPES[scale_dtype]
    smallest = 2.0**-24 if dtype == torch.float16 else 2.0**-126
    return scales.abs().clamp(smallest, torch.finfo(dtype).max).to(dtype).float().copysign(scales)
