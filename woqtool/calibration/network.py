"""The source model as blocks that run on its own weights or on replacements, and whose linears can be watched."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from woqtool.base.progress import notice
from woqtool.calibration.products import Dense, Products
from woqtool.engines.torch.blocks import Whole, find_blocks
from woqtool.engines.torch.loading import load_with
from woqtool.quant.grid import Rows, Weight
from woqtool.quant.layer import Layer
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.sources.tensors import to_torch

LOGIT_ELEMENTS = 1 << 22  # This many logits at a time stay in the cache, and off the system's allocator.
RUN_ELEMENTS = 1 << 26  # A larger weight, such as a head, is expanded to floats a part at a time.
STREAMED_RUN_ROWS = 256  # Longer runs that are read and freed at each use fragment the heap.

# A function that runs in place of a linear, given its name, its [tokens, k] input and its bias. See `Network.apply`.
Watcher = Callable[[str, Tensor, Tensor | None], Tensor]


class Multiplier(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...
    def rows(self, which: Rows) -> Tensor: ...


class Network:
    def __init__(self, source: SourceModel, products: Products, length: int, streamed: bool = False) -> None:
        """`length` is the number of tokens in a window. If `streamed`, weights are read at each use and never kept."""
        self.source = source
        self.products = products
        self.device = products.device
        self.sites = source.structure.sites
        self._floats: dict[str, Dense] = {}
        self._weights: Mapping[str, Multiplier] = {}
        self._watcher: Watcher | None = None
        self._streamed = streamed
        self._keep = False
        self.model = load_with(source, partial(_Slot, self)).to(self.device)
        linears = [name for name, site in self.sites.items() if site.role == "linear"]
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        probes = torch.from_numpy(np.random.default_rng(0).integers(min(vocabulary, 100), size=(2, length)))
        self.blocks = find_blocks(self.model, linears, probes.to(self.device))
        self.linears = [[name for name in linears if name.startswith(prefix)] for prefix in self.blocks.prefixes]
        self._floats.clear()
        self._keep = not streamed and not isinstance(self.blocks, Whole)
        if not streamed and not self._keep:
            notice(f"The blocks of {source.label} can't be run apart, so each layer needs a pass of its own: slow.")

    @contextmanager
    def using(self, weights: Mapping[str, Multiplier], watcher: Watcher | None = None) -> Iterator[None]:
        """Runs the model on `weights` within the context. The other layers keep the source's weights."""
        previous = self._weights, self._watcher
        self._weights, self._watcher = weights, watcher
        try:
            yield
        finally:
            self._weights, self._watcher = previous

    def weight(self, name: str) -> Multiplier:
        return self._weights.get(name) or self.floats(name)

    def floats(self, name: str) -> Multiplier:
        if name not in self._floats:
            self._floats[name] = self._dense(name, lambda rows: to_torch(self._source_rows(name, rows)).float())
        return self._floats[name]

    def apply(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        out = self.weight(name)(x) if len(x) else x.new_zeros(0, self.sites[name].n)
        return out if bias is None else out + bias

    def release(self) -> None:
        """Drops the source's weights, which are otherwise kept from their first use."""
        self._floats.clear()

    def original(self, name: str, rows: Rows = slice(None)) -> Tensor:
        return to_torch(self._source_rows(name, rows)).float().to(self.device).contiguous()

    def stored(self, name: str, weight: Weight) -> Dense:
        return self._dense(name, lambda rows: to_torch(weight.rows(rows).dequantize()))

    def rounded(self, layer: Layer) -> Dense:
        return self._dense(layer.name, lambda rows: to_torch(self.round(layer, rows).dequantize()))

    def round(self, layer: Layer, rows: Rows = slice(None)) -> Weight:
        return layer.grid.round(layer.name, self._source_rows(layer.name, rows), self.products.isa, self.products.team)

    def token_runs(self, hidden: Tensor) -> list[slice]:
        """Splits a window into the runs of tokens whose logits are computed at once."""
        step = max(64, LOGIT_ELEMENTS // self.model.get_output_embeddings().weight.shape[0] // 64 * 64)
        return [slice(start, start + step) for start in range(0, hidden.shape[1], step)]

    def _dense(self, name: str, read: Callable[[Rows], Tensor]) -> Dense:
        site = self.sites[name]
        step = STREAMED_RUN_ROWS if self._streamed and not site.read_whole else max(1, RUN_ELEMENTS // site.k)
        runs = [slice(start, min(start + step, site.n)) for start in range(0, site.n, step)]
        return Dense(runs, read, self.products, self._keep)

    def _source_rows(self, name: str, rows: Rows) -> NDArray[Any]:
        site = self.sites[name]
        if isinstance(rows, slice):
            return self.source.matrix(site, rows)
        if site.role == "linear":
            return self.source.matrix(site)[rows]
        return np.concatenate([self.source.matrix(site, slice(row, row + 1)) for row in rows.tolist()])


class _Slot:
    """Stands in for a module's weight, and passes each use to the network's current weight or watcher."""

    def __init__(self, network: Network, site: Site) -> None:
        self.site = site
        self.device = network.device
        self._network = network

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        network = self._network
        watcher = network._watcher if self.site.role == "linear" and len(x) else None
        return (watcher or network.apply)(self.site.name, x, bias)

    def rows(self, indices: Tensor) -> Tensor:
        weight = self._network.weight(self.site.name)
        if self._network._streamed:  # A row is read for each position, and so has that position's own gradient.
            return weight.rows(indices.numpy())
        unique, positions = np.unique(indices.cpu().numpy(), return_inverse=True)
        return weight.rows(unique)[torch.from_numpy(positions).to(self.device)]
