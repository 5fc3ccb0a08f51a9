"""The losses that `tuned` minimizes: the whole model's KL from the float model, or one block's distance from it."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from woqtool.calibration.job import Job
from woqtool.calibration.network import Multiplier
from woqtool.calibration.sensitivity import drawn_gradient
from woqtool.methods.gptq.block_solver import Streams, relative_squared_error

Weights = Mapping[str, Multiplier]
Probe = np.random.Generator | None
# Returns the loss of the weights on a window. If gradients are enabled it backpropagates, and need not compute the
# value. Given a probe, it backpropagates a random gradient instead, whose covariance is the loss's Hessian.
Objective = Callable[[Weights, int, Probe], float]


def model_divergence(job: Job, streams: Streams, fixed: Weights, tuned: Weights, window: int, probe: Probe) -> float:
    """The Objective for the whole model: the mean KL from the float model. `streams` must be past the last block."""
    network, blocks, weights = job.network, job.network.blocks, {**fixed, **tuned}
    with network.using(weights):
        hidden = blocks.embed(job.ids(window))
        for index in range(len(blocks.prefixes)):
            hidden = blocks.run(index, hidden)
    last, exact = hidden.detach().requires_grad_(hidden.requires_grad), streams.exact.get(window, network.device)
    tokens, total = hidden.shape[1], 0.0
    for run in network.token_runs(hidden):
        with network.using(weights):
            logits = blocks.logits(last[:, run])
        with torch.no_grad():
            if probe is not None:
                logits.backward(drawn_gradient(logits, probe).div_(tokens**0.5))
                continue
            ours, theirs = (values.log_softmax(dim=1) for values in (logits, blocks.logits(exact[:, run])))
            if hidden.requires_grad:
                logits.backward(ours.exp_().sub_(theirs.exp_()).div_(tokens))
            else:  # A token that both models rule out adds nothing.
                total += float((theirs.exp() * (theirs - ours)).where(theirs != -torch.inf, 0).sum())
    if hidden.requires_grad:
        hidden.backward(last.grad)
    return total / tokens


def block_distance(
    job: Job, index: int, streams: Streams, fixed: Weights, tuned: Weights, window: int, probe: Probe
) -> float:
    """The Objective for one block. The exact stream must be at its output, and the quantized stream at its input."""
    network = job.network
    with network.using({**fixed, **tuned}):
        hidden = network.blocks.run(index, streams.quantized.get(window, network.device))
    exact = streams.exact.get(window, network.device)
    loss = relative_squared_error(hidden, exact)
    if hidden.requires_grad and probe is not None:
        noise = torch.from_numpy(probe.standard_normal(hidden.shape, np.float32)).to(hidden.device)
        hidden.backward(noise * (2 / hidden.shape[1]) ** 0.5 / (exact.norm(dim=-1, keepdim=True) + 1e-15))
    elif hidden.requires_grad:
        loss.backward()
    return float(loss.detach())
