"""The losses that `tuned` minimizes: the whole model's KL from the float model, or one block's distance from it."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from woqtool.calibration.job import Job
from woqtool.calibration.network import Multiplier
from woqtool.calibration.sensitivity import drawn_gradient
from woqtool.methods.gptq.block_solver import Streams, relative_squared_error


class Objective(Protocol):
    def loss(self, weights: Mapping[str, Multiplier], window: int) -> float:
        """Returns the loss on a window. If gradients are enabled it backpropagates, and need not compute the value."""

    def probe(self, weights: Mapping[str, Multiplier], window: int, random: np.random.Generator) -> None:
        """Backpropagates a random gradient whose covariance is the loss's Hessian."""


class ModelDivergence:
    def __init__(self, job: Job, streams: Streams, fixed: Mapping[str, Multiplier]) -> None:
        """`streams` must be past the last block."""
        self._job, self._network, self._exact, self._fixed = job, job.network, streams.exact, fixed

    def probe(self, weights: Mapping[str, Multiplier], window: int, random: np.random.Generator) -> None:
        self.loss(weights, window, random)

    def loss(self, weights: Mapping[str, Multiplier], window: int, random: np.random.Generator | None = None) -> float:
        network, blocks, weights = self._network, self._network.blocks, {**self._fixed, **weights}
        with network.using(weights):
            hidden = blocks.embed(self._job.ids(window))
            for index in range(len(blocks.prefixes)):
                hidden = blocks.run(index, hidden)
        last, exact = hidden.detach().requires_grad_(hidden.requires_grad), self._exact.get(window, network.device)
        tokens, total = hidden.shape[1], 0.0
        for run in network.token_runs(hidden):
            with network.using(weights):
                logits = blocks.logits(last[:, run])
            with torch.no_grad():
                if random is not None:
                    logits.backward(drawn_gradient(logits, random).div_(tokens**0.5))
                    continue
                ours, theirs = (values.log_softmax(dim=1) for values in (logits, blocks.logits(exact[:, run])))
                if hidden.requires_grad:
                    logits.backward(ours.exp_().sub_(theirs.exp_()).div_(tokens))
                else:  # A token that both models rule out adds nothing.
                    total += float((theirs.exp() * (theirs - ours)).where(theirs != -torch.inf, 0).sum())
        if hidden.requires_grad:
            hidden.backward(last.grad)
        return total / tokens


class BlockDistance:
    def __init__(self, job: Job, index: int, streams: Streams, fixed: Mapping[str, Multiplier]) -> None:
        """The exact stream is at the block's output, and the quantized one at its input."""
        self._network, self._index, self._streams, self._fixed = job.network, index, streams, fixed

    def loss(self, weights: Mapping[str, Multiplier], window: int) -> float:
        loss = relative_squared_error(*self._run(weights, window))
        if loss.requires_grad:
            loss.backward()
        return float(loss.detach())

    def probe(self, weights: Mapping[str, Multiplier], window: int, random: np.random.Generator) -> None:
        hidden, exact = self._run(weights, window)
        noise = torch.from_numpy(random.standard_normal(hidden.shape, np.float32)).to(hidden.device)
        if hidden.requires_grad:
            hidden.backward(noise * (2 / hidden.shape[1]) ** 0.5 / (exact.norm(dim=-1, keepdim=True) + 1e-15))

    def _run(self, weights: Mapping[str, Multiplier], window: int) -> tuple[Tensor, Tensor]:
        network = self._network
        with network.using({**self._fixed, **weights}):
            hidden = network.blocks.run(self._index, self._streams.quantized.get(window, network.device))
        return hidden, self._streams.exact.get(window, network.device)
