"""A weight on one of woq's own grids, which is what a checkpoint stores and the kernels multiply by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from woqtool.quant.floats import from_float32, to_float32
from woqtool.quant.grid import Arrays, Rows, Weight, join_rows
from woqtool.quant.packing import pack, unpack

if TYPE_CHECKING:
    from woqtool.quant.scheme import Scheme


@dataclass(frozen=True, eq=False)
class QuantizedWeight(Weight):
    grid: "Scheme"
    k: int
    packed: NDArray[np.int32]  # [n, words]
    scales: NDArray[Any]  # [n, groups], in the scheme's scale type
    zeros: NDArray[np.uint8] | None  # [n, groups]; None for sym, where all are 2^(bits - 1)
    # If given, stored column j belongs to input order[j]. Codes, groups and kernels all use the stored order.
    order: NDArray[np.int32] | None = None

    @property
    def n(self) -> int:
        return len(self.packed)

    def rows(self, which: Rows) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[which]
        return replace(self, packed=self.packed[which], scales=self.scales[which], zeros=zeros)

    def arrays(self) -> Arrays:
        return {"packed": self.packed, "scales": self.scales.view(np.uint8), "zeros": self.zero_points()}

    def codes(self) -> NDArray[np.uint8]:
        return unpack(self.packed, self.grid.bits, self.k)

    def zero_points(self) -> NDArray[np.uint8]:
        if self.zeros is None:
            return np.full(self.scales.shape, 2 ** (self.grid.bits - 1), np.uint8)
        return self.zeros

    def per_input(self, per_group: NDArray[Any]) -> NDArray[np.float32]:
        """Expands [n, groups] values to [n, k]."""
        repeats = min(self.grid.group_size, self.k)
        return np.repeat(to_float32(per_group), repeats, axis=1)[:, : self.k]

    def dequantize(self) -> NDArray[np.float32]:
        """Returns the values with their columns in the order of the layer's inputs."""
        values = (self.codes() - self.per_input(self.zero_points())) * self.per_input(self.scales)
        return values if self.order is None else values[:, np.argsort(self.order)]


def from_codes(
    scheme: "Scheme", codes: NDArray[np.uint8], scales: NDArray[np.float32], zeros: NDArray[np.uint8]
) -> QuantizedWeight:
    stored = from_float32(scales, scheme.scale_dtype)
    points = None if scheme.symmetric else np.ascontiguousarray(zeros)
    return QuantizedWeight(scheme, codes.shape[1], pack(codes, scheme.bits), stored, points)


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Joins the rows of several weights that have the same scheme, k and order."""
    first = weights[0]
    if len(weights) == 1:
        return first
    return replace(cast(QuantizedWeight, join_rows(weights, first.k)), order=first.order)
