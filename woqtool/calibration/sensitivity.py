"""The sweep: one pass of gradients through the model, which shows how much its output depends on each layer's.

The gradient is that of the log-probability of tokens drawn from the model itself. Its covariance is the Fisher
information, so a change d in a layer's output costs a KL of about (gradient . d)^2 / 2.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from woqtool.base.progress import progress
from woqtool.calibration.network import Multiplier, Network
from woqtool.calibration.products import Gram, Products
from woqtool.calibration.workspace import Store, Workspace
from woqtool.quant.grid import Rows
from woqtool.quant.layer import Layer
from woqtool.sources.site import Site

ROUNDED_BLOCKS = (32, 256)  # llama.cpp rounds a packed weight's inputs to 8 bits, in blocks of the weight's own size.


@dataclass(frozen=True)
class Observer:
    """A reader of a sweep's gradients. What it receives doesn't depend on the sweep's other observers."""

    # Receives a layer's name, its [m, k] inputs and the [m, n] gradient at its outputs. For an embedding's lookup it
    # receives m row numbers, which are distinct unless the network is streamed, and the [m, k] gradient at those rows.
    add: Callable[[str, Tensor, Tensor], None]
    finish_block: Callable[[int], None] = lambda _: None  # runs after each block, from the last to block 0
    ends: Collection[str] = ()  # the layers to observe outside the blocks, such as the head and the embedding


class Effect:
    """What an error in one weight would cost the model's output, summed over that weight's uses in a sweep.
    An error E costs a KL of about the mean of E[r] @ inputs @ E[r] / 2, over rows r weighted by `rows`."""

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


@torch.no_grad()
def sweep(
    network: Network,
    windows: Mapping[int, Tensor],
    observers: Sequence[Observer],
    description: str,
    seed: int = 0,
    workspace: Workspace | None = None,
    rounded: Mapping[str, Layer] | None = None,
) -> None:
    """Runs the [1, length] `windows` forward and then backward, a block at a time. A window's key seeds its draws.

    With `rounded`, those layers of the blocks are plainly rounded, and the gradient is that of the KL from the float
    model. A `workspace` puts the blocks' inputs on disk, so that the host's memory stays flat in depth.
    """
    blocks, depth, device = network.blocks, len(network.linears), network.device
    linears = [name for name, site in network.sites.items() if site.role == "linear"]
    states = Store(workspace, on_disk=not network.products.on_device)
    exact, gradients = Store(workspace), Store(workspace)

    def rounded_block(index: int) -> dict[str, Multiplier]:
        return {name: network.rounded(rounded[name]) for name in network.linears[index] if rounded and name in rounded}

    def watched(by: Sequence[Observer], names: list[str], weights: dict[str, Multiplier]) -> dict[str, Multiplier]:
        for observer in by:
            for name in {*names, *observer.ends}:
                weights[name] = _Watched(network, name, weights.get(name), observer)
        return weights

    with progress(description, 4 * depth) as advance:
        for window, ids in windows.items():
            states[0, window] = exact[window] = blocks.embed(ids)
        for index in range(depth):
            block = rounded_block(index)
            for window in windows:
                with network.using(block):
                    states[index + 1, window] = blocks.run(index, states.get((index, window), device))
                if rounded is not None:
                    exact[window] = blocks.run(index, exact.get(window, device))
            network.release()
            advance(1)
        with network.using(watched(observers, [], {})):
            for window in windows:
                target = np.random.default_rng([seed, window]) if rounded is None else exact.get(window, device)
                gradients[window] = _gradient_before_head(network, states.get((depth, window), device), target)
        network.release()
        before_blocks = watched([observer for observer in observers if observer.ends], linears, {})
        for index in reversed(range(depth)):
            block = watched(observers, linears, rounded_block(index))
            for window, ids in windows.items():
                hidden = states.get((index, window), device)
                with torch.enable_grad(), network.using(block):
                    out = blocks.run(index, hidden.requires_grad_(hidden.is_floating_point()))
                    out.backward(gradients.get(window, device))
                if hidden.grad is not None:
                    gradients[window] = hidden.grad
                with torch.enable_grad(), network.using(before_blocks):
                    if index == 0 and (embedded := blocks.embed(ids)).requires_grad:
                        embedded.backward(hidden.grad)
            network.release()
            for observer in observers:
                observer.finish_block(index)
            advance(3)


def drawn_gradient(logits: Tensor, random: np.random.Generator) -> Tensor:
    """Returns the gradient, at the logits, of the negative log-probability of one token drawn from each row."""
    probabilities = logits.softmax(dim=1)
    running = probabilities.cumsum(dim=1)
    draws = torch.from_numpy(random.random((len(logits), 1), np.float32)).to(logits.device) * running[:, -1:]
    drawn = torch.searchsorted(running, draws).clamp_(max=logits.shape[1] - 1)
    return probabilities.scatter_(1, drawn, probabilities.gather(1, drawn) - 1)


def _gradient_before_head(network: Network, hidden: Tensor, target: Tensor | np.random.Generator) -> Tensor:
    """Returns the gradient at the last hidden state. `target` is the float model's state, or draws the tokens."""
    hidden.requires_grad_()
    for tokens in network.token_runs(hidden):
        with torch.enable_grad():
            logits = network.blocks.logits(hidden[:, tokens])
        if isinstance(target, Tensor):
            logits.backward(logits.detach().softmax(dim=1) - network.blocks.logits(target[:, tokens]).softmax(dim=1))
        else:
            logits.backward(drawn_gradient(logits.detach(), target))
    assert hidden.grad is not None
    return hidden.grad


@dataclass(frozen=True)
class _Watched:
    """A weight that reports each use to an observer once that use's gradient is known."""

    network: Network
    name: str
    weight: Multiplier | None  # None for the source's, which the network may release between uses
    observer: Observer

    def __call__(self, x: Tensor) -> Tensor:
        out = (self.weight or self.network.floats(self.name))(x)
        if torch.is_grad_enabled():  # A recurrent model may turn gradients off for some of its cycles.
            out = out if out.requires_grad else out.requires_grad_().clone()
            out.register_hook(partial(self.observer.add, self.name, x.detach()))
        return out

    def rows(self, which: Rows) -> Tensor:
        rows = (self.weight or self.network.floats(self.name)).rows(which)
        if torch.is_grad_enabled() and self.network.sites[self.name].role != "linear":
            numbers = torch.as_tensor(which).to(rows.device)
            rows.requires_grad_().register_hook(partial(self.observer.add, self.name, numbers))
        return rows
