"""How much the model's output depends on each layer's, from one backward sweep through the float blocks.

The gradient is that of the log-probability of tokens drawn from the model itself. Its second moment is the Fisher
information, so a change d in a layer's output costs a KL of about (gradient . d)^2 / 2.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from woqtool.base.progress import progress
from woqtool.calibration.effect import Effect, Watched
from woqtool.calibration.job import Job
from woqtool.calibration.network import Multiplier

SWEPT_TOKENS = 6144

Observer = Callable[[str, Tensor, Tensor], None]  # a linear's name, its inputs, and the gradient at its outputs


def end_effects(job: Job, names: Iterable[str]) -> dict[str, Effect]:
    """For a sweep to fill: one for each head or embedding among those layers."""
    sites = (job.network.sites[name] for name in names)
    return {site.name: Effect(site, job.network.products) for site in sites if site.role != "linear"}


def sweep(
    job: Job, observe: Observer, description: str, ends: Mapping[str, Effect], rounded: bool = False
) -> Iterator[int]:
    """Yields each block's number, from the last, once `observe` has seen all its calls. The effects of the
    `ends` are complete at the last.

    If `rounded`, the blocks are plainly rounded instead, and the gradient is that of their KL from the float model.
    """
    network, device = job.network, job.network.device
    blocks, depth = network.blocks, len(network.linears)
    training = job.training
    count = min(len(training), -(-SWEPT_TOKENS // job.windows.shape[1]))
    windows = [training[index * len(training) // count] for index in range(count)]
    states = job.workspace.store(on_disk=not network.products.on_device)  # the host's memory stays flat in depth
    exact, gradients = job.workspace.store(), job.workspace.store()

    watched = {name: Watched(partial(network.floats, name), effect) for name, effect in ends.items()}

    def weights(index: int) -> dict[str, Multiplier]:
        names = [name for name in network.linears[index] if rounded and name in job.layers]
        return {name: network.rounded(job.layers[name]) for name in names}

    def watch(name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        out, inputs = network.apply(name, x, bias), x.detach()
        if not torch.is_grad_enabled():  # a recurrent model may turn gradients off for some of its cycles
            return out
        out = out if out.requires_grad else out.requires_grad_().clone()
        out.register_hook(lambda gradient: observe(name, inputs, gradient))
        return out

    with progress(description, 4 * depth) as advance:
        for window in windows:
            states[0, window] = exact[window] = blocks.embed(job.ids(window))
        for index in range(depth):
            block = weights(index)
            for window in windows:
                with network.using(block):
                    states[index + 1, window] = blocks.run(index, states.get((index, window), device))
                if rounded:
                    exact[window] = blocks.run(index, exact.get(window, device))
            network.release()
            advance(1)
        for window in windows:
            aim = exact.get(window, device) if rounded else np.random.default_rng([job.seed, window])
            with network.using(watched):
                gradients[window] = _at_the_head(job, states.get((depth, window), device), aim)
        for index in reversed(range(depth)):
            network.release()
            block = weights(index)
            for window in windows:
                hidden = states.get((index, window), device)
                with torch.enable_grad(), network.using(block | watched, watch):
                    out = blocks.run(index, hidden.requires_grad_(hidden.is_floating_point()))
                    out.backward(gradients.get(window, device))
                    if index == 0 and watched and hidden.grad is not None:
                        embedded = blocks.embed(job.ids(window))
                        if embedded.requires_grad:
                            embedded.backward(hidden.grad)
                if hidden.grad is not None:
                    gradients[window] = hidden.grad
            yield index
            advance(3)
        network.release()


def drawn_gradient(logits: Tensor, random: np.random.Generator) -> Tensor:
    """Of the negative log-probability of one token drawn from each row."""
    probabilities = logits.softmax(dim=1)
    running = probabilities.cumsum(dim=1)
    draws = torch.from_numpy(random.random((len(logits), 1), np.float32)).to(logits.device) * running[:, -1:]
    drawn = torch.searchsorted(running, draws).clamp_(max=logits.shape[1] - 1)
    return probabilities.scatter_(1, drawn, probabilities.gather(1, drawn) - 1)


def _at_the_head(job: Job, hidden: Tensor, aim: Tensor | np.random.Generator) -> Tensor:
    """`aim` is the float model's hidden state, or what to draw tokens with."""
    hidden.requires_grad_()
    for tokens in job.network.token_runs(hidden):
        with torch.enable_grad():
            logits = job.network.blocks.logits(hidden[:, tokens])
        if isinstance(aim, Tensor):
            logits.backward(logits.detach().softmax(dim=1) - job.network.blocks.logits(aim[:, tokens]).softmax(dim=1))
        else:
            logits.backward(drawn_gradient(logits.detach(), aim))
    assert hidden.grad is not None
    return hidden.grad
