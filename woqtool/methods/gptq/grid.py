"""The values that a weight may take. The solver says which errors matter, and a grid finds the codes."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from woqtool import _native
from woqtool.calibration.job import Job
from woqtool.calibration.products import Products
from woqtool.methods.gptq.device_search import device_search
from woqtool.methods.gptq.feedback import Feedback
from woqtool.quant.block_types import AnyLayer, BlockLayer, BlockType
from woqtool.quant.blocks import AnyWeight, BlockWeight, search_blocks
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight, from_codes
from woqtool.sources.tensors import to_numpy

Stored = TypeVar("Stored", covariant=True)
Codes = tuple[NDArray[Any], ...]  # a grid's own arrays, each with a row for each of the weight's


class Grid(Protocol[Stored]):
    @property
    def together(self) -> int:
        """Each run of so many columns must be rounded one after another."""

    def search(self, weights: Tensor, feedback: Feedback) -> Codes:
        """Proposes scales, as they will be stored, and rounds on them."""

    def decode(self, codes: Codes) -> NDArray[np.float32]: ...
    def store(self, codes: Codes) -> Stored: ...


@dataclass(frozen=True)
class UniformGrid:
    """woq's own format. Its search runs in native code, or in torch on a GPU."""

    grid: Scheme
    sym_range: str
    products: Products
    # Chosen by SmolLM2-135M's KL on held-out calibration text, at int3.
    trials: int = 2  # grids, of which each group keeps its best
    sweeps: int = 4  # of refitting the scales and moving single codes

    @property
    def together(self) -> int:
        return self.grid.group_size

    def search(self, weights: Tensor, feedback: Feedback) -> Codes:
        scheme, (n, k), products = self.grid, weights.shape, self.products
        kind, effort = self.sym_range if scheme.symmetric else "asym", (self.trials, self.sweeps)
        if products.on_device:
            found = device_search(weights, scheme, kind, feedback, *effort)
            return tuple(to_numpy(part.cpu()) for part in found)
        groups = (n, scheme.groups(k))
        codes: tuple[Any, Any, Any] = (
            np.empty((n, k), np.uint8),
            np.empty(groups, np.float32),
            np.empty(groups, np.uint8),
        )
        grid = (scheme.bits, scheme.group_size, kind, scheme.scale_dtype)
        _native.search(to_numpy(weights), *feedback.arrays, *grid, *effort, *codes, products.isa, products.team)
        return codes

    def decode(self, codes: Codes) -> NDArray[np.float32]:
        return self.store(codes).dequantize()

    def store(self, codes: Codes) -> QuantizedWeight:
        return from_codes(self.grid, *codes)


@dataclass(frozen=True)
class BlockGrid:
    """One of GGUF's types. Its search always runs in native code."""

    kind: BlockType
    products: Products
    breadth: int = 8

    @property
    def together(self) -> int:
        return self.kind.group_size

    def search(self, weights: Tensor, feedback: Feedback) -> Codes:
        (_, order, shares, pivots), values, products = feedback.arrays, to_numpy(weights.cpu()), self.products
        return search_blocks(
            values, self.kind, (order, shares, pivots), self.breadth, products.isa, products.team
        ).parts

    def decode(self, codes: Codes) -> NDArray[np.float32]:
        return self.store(codes).dequantize()

    def store(self, codes: Codes) -> BlockWeight:
        return BlockWeight(self.kind, *codes)


def grid_of(layer: AnyLayer, job: Job, quick: bool = False) -> Grid[AnyWeight]:
    """A `quick` one searches less: for the method of that name, and to compare a layer's forms."""
    products = job.network.products
    if isinstance(layer, BlockLayer):
        return BlockGrid(layer.kind, products, breadth=5) if quick else BlockGrid(layer.kind, products)
    grid = UniformGrid(layer.grid, job.sym_range, products)
    return replace(grid, trials=1, sweeps=0) if quick else grid
