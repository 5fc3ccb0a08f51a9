"""`--target-bits`: a width for each layer, by what its error at each width would cost the model's output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from woqtool.calibration.job import Job
from woqtool.calibration.products import Gram, Prepared
from woqtool.calibration.sensitivity import sweep
from woqtool.checkpoint.format import Layer
from woqtool.methods.gptq.grid import UniformGrid
from woqtool.methods.gptq.solver import Moment, Solver, usable
from woqtool.methods.mixed_bits.widths import at_width, sharing_groups
from woqtool.quant.scheme import BITS

SAMPLED_ROWS = 256
# At int2 errors are too large for a quadratic to describe. Chosen by SmolLM2-135M's KL on held-out text.
INT2_PENALTY = 2.0
BUDGET_STEPS = 1 << 16  # of the knapsack's table


@dataclass
class _Effect:
    """An error E costs a KL of about the sum over rows of rows[r] * E[r] @ inputs @ E[r] / 2."""

    inputs: Gram  # each token weighted by its gradient's squared length
    rows: Tensor


def measure_costs(job: Job, calibrated: bool) -> dict[str, list[float]]:
    """For each linear, and each of BITS, the KL that it would add, summed over the swept tokens."""
    network = job.network
    effects: dict[str, _Effect] = {}
    costs: dict[str, list[float]] = {}

    def observe(name: str, x: Tensor, gradient: Tensor) -> None:
        if name not in job.layers:
            return
        if name not in effects:
            effects[name] = _Effect(Gram(x.shape[1], network.products), gradient.new_zeros(gradient.shape[1]))
        effects[name].inputs.add(x * gradient.norm(dim=1, keepdim=True))
        effects[name].rows += gradient.square().sum(0)

    for _ in sweep(job, observe, "Measuring each width's effect"):
        for name in list(effects):
            effect = effects.pop(name)
            if usable(total := effect.inputs.total()):
                costs[name] = _costs(job, job.layers[name], total, effect, calibrated)
                costs[name][BITS.index(2)] *= INT2_PENALTY
    return costs if calibrated else _in_context(job, costs)


def _in_context(job: Job, alone: dict[str, list[float]]) -> dict[str, list[float]]:
    """Plain rounding's errors are biased, and add up across tokens and layers. So each layer's costs are scaled to its
    share of the KL that the rounded model really has: half of its error times the gradient there."""
    network = job.network
    errors: dict[str, Prepared] = {}
    shares = dict.fromkeys(alone, 0.0)

    def observe(name: str, x: Tensor, gradient: Tensor) -> None:
        if name not in shares:
            return
        if name not in errors:
            rounded = network.rounded(job.layers[name], job.sym_range).rows(slice(None))
            errors[name] = network.products.prepare(rounded - network.original(name))
        shares[name] += float((network.products.multiply(x, errors[name]) * gradient).sum()) / 2

    for _ in sweep(job, observe, "Measuring each layer's share of the loss", rounded=True):
        errors.clear()
    typical, costs = max(sum(shares.values()), 0) / max(len(shares), 1), {}
    for name, own in alone.items():
        base = own[BITS.index(job.layers[name].scheme.bits)]
        share = max(shares[name], min(base, typical or base) / 2)  # a small share is mostly noise
        costs[name] = [cost * share / base for cost in own] if base > 0 else own
    return costs


def _costs(job: Job, layer: Layer, inputs: Tensor, effect: _Effect, calibrated: bool) -> list[float]:
    """From evenly spaced quantiles of the rows' importance, so that each sampled row counts alike."""
    network = job.network
    running = effect.rows.cpu().double().cumsum(0).numpy()
    quantiles = (np.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * running[-1]
    rows, counts = np.unique(np.searchsorted(running, quantiles), return_counts=True)
    original = network.weight(layer.name).rows(rows).contiguous()
    solver = Solver(Moment.of_inputs(inputs, effect.inputs.rows)) if calibrated else None
    costs = []
    for bits in BITS:
        narrow = at_width(layer, bits)
        grid = UniformGrid(narrow.scheme, job.sym_range, network.products, trials=1, sweeps=0)
        weight = solver.solve(original, grid) if solver else network.round(narrow, job.sym_range, rows)
        error = torch.from_numpy(weight.dequantize()).to(network.device) - original
        each = (network.products.multiply(error, inputs) * error).sum(1)
        costs.append(float(each.cpu().numpy() @ counts) / SAMPLED_ROWS / 2)
    return costs


def allocate(layers: Sequence[Layer], costs: Mapping[str, Sequence[float]], target_bits: float) -> list[Layer]:
    """The cheapest choice that fits, by dynamic programming. `costs` lacks layers that no token reached."""
    linears = [layer for layer in layers if layer.role == "linear"]
    groups = sharing_groups(linears)
    # A layer that was never measured is taken for a typical one, and not for one that doesn't matter.
    known = [np.divide(costs[layer.name], layer.n * layer.k) for layer in linears if layer.name in costs]
    typical = np.median(known, axis=0) if known else 4.0 ** -np.array(BITS)
    losses = np.array([sum(np.array(costs.get(x.name, typical * x.n * x.k)) for x in group) for group in groups])
    sizes = np.array([[sum(at_width(layer, bits).nbytes for layer in group) for bits in BITS] for group in groups])
    budget = math.floor(target_bits * sum(layer.n * layer.k for layer in linears) / 8 + 1e-6)
    choice = _knapsack(sizes - sizes[:, :1], losses, min(budget, sizes[:, -1].sum()) - sizes[:, 0].sum())
    widths = {layer.name: BITS[index] for group, index in zip(groups, choice, strict=True) for layer in group}
    return [
        replace(layer, scheme=replace(layer.scheme, bits=widths.get(layer.name, layer.scheme.bits))) for layer in layers
    ]


def _knapsack(sizes: np.ndarray, losses: np.ndarray, budget: int) -> list[int]:
    """One option from each row, in rising order of size from 0. Sizes are rounded up where the table needs it, and
    what that leaves over is then spent greedily."""
    unit = max(int(np.gcd.reduce(sizes, axis=None)), -(-budget // BUDGET_STEPS), 1)
    steps, capacity = -(-sizes // unit), budget // unit
    least, picks = np.zeros(capacity + 1), []
    for row_steps, row_losses in zip(steps, losses, strict=True):
        options = np.full((len(row_steps), capacity + 1), np.inf)
        for option, (step, loss) in enumerate(zip(row_steps, row_losses, strict=True)):
            if step <= capacity:
                options[option, step:] = least[: capacity + 1 - step] + loss
        least = options.min(axis=0)
        picks.append(options.argmin(axis=0).astype(np.uint8))
    choice = np.zeros(len(sizes), int)
    for row in reversed(range(len(sizes))):
        choice[row] = picks[row][capacity]
        capacity -= steps[row, choice[row]]
    every = np.arange(len(sizes))
    while True:
        growth = sizes - sizes[every, choice, None]
        fits = (growth > 0) & (growth <= budget - sizes[every, choice].sum())
        if not fits.any():
            return choice.tolist()
        worth = np.where(fits, (losses[every, choice, None] - losses) / np.maximum(growth, 1), -np.inf)
        row, option = divmod(int(worth.argmax()), sizes.shape[1])
        choice[row] = option
