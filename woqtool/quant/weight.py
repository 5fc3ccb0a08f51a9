"""The one type that every method produces, and that files and kernels consume."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.quant.floats import from_float32, to_float32
from woqtool.quant.packing import pack, unpack
from woqtool.quant.scheme import Scheme


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [n, k] weight (outputs, inputs) whose values are (code - zero) * scale."""

    grid: Scheme
    k: int
    packed: NDArray[np.int32]  # [n, words]
    scales: NDArray[Any]  # [n, groups], in the scheme's scale type
    zeros: NDArray[np.uint8] | None  # [n, groups]; None for sym, where all are 2^(bits - 1)
    # If given, stored column j belongs to input order[j]. Codes, groups and kernels go by the stored columns.
    order: NDArray[np.int32] | None = None

    @property
    def n(self) -> int:
        return len(self.packed)

    def rows(self, which: slice | NDArray[np.intp]) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[which]
        return replace(self, packed=self.packed[which], scales=self.scales[which], zeros=zeros)

    def codes(self) -> NDArray[np.uint8]:
        return unpack(self.packed, self.grid.bits, self.k)

    def zero_points(self) -> NDArray[np.uint8]:
        if self.zeros is None:
            return np.full(self.scales.shape, 2 ** (self.grid.bits - 1), np.uint8)
        return self.zeros

    def per_input(self, per_group: NDArray[Any]) -> NDArray[np.float32]:
        """[n, groups] to [n, k]."""
        repeats = min(self.grid.group_size, self.k)
        return np.repeat(to_float32(per_group), repeats, axis=1)[:, : self.k]

    def dequantize(self) -> NDArray[np.float32]:
        """In the inputs' order."""
        values = (self.codes() - self.per_input(self.zero_points())) * self.per_input(self.scales)
        return values if self.order is None else values[:, np.argsort(self.order)]


def from_codes(
    scheme: Scheme, codes: NDArray[np.uint8], scales: NDArray[np.float32], zeros: NDArray[np.uint8]
) -> QuantizedWeight:
    """The scales are rounded to the scheme's type. For sym, `zeros` is not read."""
    stored = from_float32(scales, scheme.scale_dtype)
    points = None if scheme.symmetric else np.ascontiguousarray(zeros)
    return QuantizedWeight(scheme, codes.shape[1], pack(codes, scheme.bits), stored, points)


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """The rows of several weights that have one scheme, one k and one order."""
    first = weights[0]
    if len(weights) == 1:
        return first
    zeros = None if first.zeros is None else np.concatenate([weight.zero_points() for weight in weights])
    scales = np.concatenate([weight.scales.view(np.uint8) for weight in weights]).view(first.scales.dtype)
    return replace(first, packed=np.concatenate([weight.packed for weight in weights]), scales=scales, zeros=zeros)
