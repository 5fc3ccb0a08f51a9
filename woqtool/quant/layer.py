"""A quantized module, as a plan or a file's header describes it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from woqtool.quant.grid import Grid


@dataclass(frozen=True)
class Layer:
    name: str
    n: int
    k: int
    grid: Grid
    method: str
    role: str  # "linear" within the decoder's blocks, or else "head" or "embedding"

    @property
    def nbytes(self) -> int:
        return self.grid.nbytes(self.n, self.k)

    def describe(self) -> dict[str, Any]:
        return self.grid.describe() | {"method": self.method}


def bits_per_weight(layers: Iterable[Layer]) -> float | None:
    """Returns the mean over the block linears, with their scales and zero points, or None if there are none."""
    linears = [layer for layer in layers if layer.role == "linear"]
    weights = sum(layer.n * layer.k for layer in linears)
    return 8 * sum(layer.nbytes for layer in linears) / weights if weights else None
