"""What an error in one weight would cost the model's output, summed over that weight's uses in a sweep."""

import torch
from torch import Tensor

from woqtool.calibration.products import Gram, Products
from woqtool.sources.site import Site

ROUNDED_BLOCKS = (32, 256)  # llama.cpp rounds a packed weight's inputs to 8 bits, in blocks of the weight's own size.


class Effect:
    """An error E costs a KL of about the mean of E[r] @ inputs @ E[r] / 2, over rows r weighted by `rows`."""

    def __init__(self, site: Site, products: Products) -> None:
        self.inputs = Gram(site.k, products)  # Each token is weighted by its gradient's squared norm.
        self.rows = torch.zeros(site.n, device=products.device)
        # For each block size, the squared error of rounding each input to 8 bits, with the same token weights.
        self.noise = {size: self.rows.new_zeros(site.k) for size in ROUNDED_BLOCKS if site.k % size == 0}

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """Adds a product or an embedding's lookup, as an Observer receives them. A tied head has both kinds."""
        if not x.is_floating_point():
            self.inputs.add(gradient)
            self.rows[x] += gradient.square().sum(1)
            return
        weighted = x * gradient.norm(dim=1, keepdim=True)
        self.inputs.add(weighted)
        self.rows += gradient.square().sum(0)
        for size, noise in self.noise.items():
            blocks = weighted.view(len(x), -1, size)
            steps = blocks.abs().amax(2, keepdim=True) / 127 + 1e-30
            noise += (blocks - (blocks / steps).round() * steps).square().sum(0).flatten()
