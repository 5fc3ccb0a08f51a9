"""What an error in one weight would cost the model's output, gathered from the calls of a sweep."""

from collections.abc import Callable

import torch
from torch import Tensor

from woqtool.calibration.network import Multiplier
from woqtool.calibration.products import Gram, Products, Rows
from woqtool.sources.site import Site

ROUNDED_BLOCKS = (32, 256)  # llama.cpp rounds a packed weight's inputs to 8 bits, in blocks of the weight's own size


class Effect:
    """An error E costs a KL of about the mean of E[r] @ inputs @ E[r] / 2, over rows r weighted by `rows`."""

    def __init__(self, site: Site, products: Products) -> None:
        self.inputs = Gram(site.k, products)  # each token weighted by its gradient's squared length
        self.rows = torch.zeros(site.n, device=products.device)
        # By the block's size: the squares of what rounding takes from each input, weighted likewise.
        self.noise = {size: self.rows.new_zeros(site.k) for size in ROUNDED_BLOCKS if site.k % size == 0}

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """A product's inputs, and the gradient at its outputs."""
        weighted = x * gradient.norm(dim=1, keepdim=True)
        self.inputs.add(weighted)
        self.rows += gradient.square().sum(0)
        for size, noise in self.noise.items():
            blocks = weighted.view(len(x), -1, size)
            steps = blocks.abs().amax(2, keepdim=True) / 127 + 1e-30
            noise += (blocks - (blocks / steps).round() * steps).square().sum(0).flatten()

    def add_lookup(self, rows: Rows, gradient: Tensor) -> None:
        """An embedding's rows, and the gradient at each."""
        self.inputs.add(gradient)
        self.rows[rows] += gradient.square().sum(1)


class Watched:
    """A head or an embedding that adds each use to its effect. If they are tied, it has both kinds."""

    def __init__(self, weight: Callable[[], Multiplier], effect: Effect) -> None:
        self._weight, self._effect = weight, effect

    def __call__(self, x: Tensor) -> Tensor:
        out, inputs = self._weight()(x), x.detach()
        if out.requires_grad:
            out.register_hook(lambda gradient: self._effect.add(inputs, gradient))
        return out

    def rows(self, which: Rows) -> Tensor:
        rows = self._weight().rows(which)
        if torch.is_grad_enabled():
            rows.requires_grad_().register_hook(lambda gradient: self._effect.add_lookup(which, gradient))
        return rows
