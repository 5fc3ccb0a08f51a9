"""What each form of a layer, such as a width or a type, would cost the model's output."""

import numpy as np
import torch
from torch import Tensor

from woqtool.calibration.effect import Effect
from woqtool.calibration.job import Job
from woqtool.calibration.products import Prepared
from woqtool.calibration.sensitivity import end_effects, sweep
from woqtool.methods.gptq.solver import Solver, usable
from woqtool.methods.mixed_bits.allocation import Choices
from woqtool.quant.layer import Layer

SAMPLED_ROWS = 256
# At 2 bits errors are too large for a quadratic to describe. Chosen by SmolLM2-135M's KL on held-out text.
INT2_PENALTY = 2.0


def measure_costs(job: Job, forms: Choices, calibrated: bool) -> dict[str, list[float]]:
    """For each form of each layer, the KL that it would add, summed over the swept tokens."""
    network = job.network
    effects: dict[str, Effect] = {}
    costs: dict[str, list[float]] = {}

    def observe(name: str, x: Tensor, gradient: Tensor) -> None:
        if name not in forms:
            return
        if name not in effects:
            effects[name] = Effect(network.sites[name], network.products)
        effects[name].add(x, gradient)

    def settle(found: dict[str, Effect]) -> None:
        for name in list(found):
            effect = found.pop(name)
            if usable(total := effect.inputs.total()):
                costs[name] = _costs(job, list(forms[name]), total, effect, calibrated)

    ends = end_effects(job, [name for name in forms if len(forms[name]) > 1])
    for _ in sweep(job, observe, "Measuring each width's effect", ends):
        settle(effects)
    settle(ends)
    return costs if calibrated else _in_context(job, forms, costs)


def _in_context(job: Job, forms: Choices, alone: dict[str, list[float]]) -> dict[str, list[float]]:
    """Plain rounding's errors are biased, and add up across tokens and layers. So each layer's costs are scaled to its
    share of the KL that the rounded model really has: half of its error times the gradient there."""
    network = job.network
    errors: dict[str, Prepared] = {}
    shares = {name: 0.0 for name in alone if name in job.layers and network.sites[name].role == "linear"}

    def observe(name: str, x: Tensor, gradient: Tensor) -> None:
        if name not in shares:
            return
        if name not in errors:
            rounded = network.rounded(job.layers[name]).rows(slice(None))
            errors[name] = network.products.prepare(rounded - network.original(name))
        shares[name] += float((network.products.multiply(x, errors[name]) * gradient).sum()) / 2

    for _ in sweep(job, observe, "Measuring each layer's share of the loss", {}, rounded=True):
        errors.clear()
    typical, costs = max(sum(shares.values()), 0) / max(len(shares), 1), dict(alone)
    for name in shares:
        own = alone[name]
        base = own[forms[name].index(job.layers[name])]
        share = max(shares[name], min(base, typical or base) / 2)  # a small share is mostly noise
        costs[name] = [cost * share / base for cost in own] if base > 0 else own
    return costs


def _costs(job: Job, forms: list[Layer], inputs: Tensor, effect: Effect, calibrated: bool) -> list[float]:
    """From evenly spaced quantiles of the rows' importance, so that each sampled row counts alike."""
    network = job.network
    running = effect.rows.cpu().double().cumsum(0).numpy()
    quantiles = (np.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * running[-1]
    rows, counts = np.unique(np.searchsorted(running, quantiles), return_counts=True)
    original, solver = (
        network.original(forms[0].name, rows),
        Solver(inputs, effect.inputs.rows, network.products, quick=True),
    )
    rounded = [form for form in forms if form.grid.level_count]
    costs = dict.fromkeys(forms, 0.0)
    for form in sorted(rounded, key=lambda form: form.grid.group_size):  # each order is factored once
        weight = solver.solve(original, form.grid) if calibrated else network.round(form, rows)
        error = torch.from_numpy(weight.dequantize()).to(network.device) - original
        each = (network.products.multiply(error, inputs) * error).sum(1)
        each *= INT2_PENALTY if form.grid.level_count == 4 else 1
        if form.grid.input_block:
            each += original.square() @ effect.noise[form.grid.input_block]
        costs[form] = float(each.cpu().numpy() @ counts) / SAMPLED_ROWS / 2
    return list(costs.values())
