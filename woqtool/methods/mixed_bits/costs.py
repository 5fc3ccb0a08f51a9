"""What each choice of grid for a layer, such as a width or a GGUF type, would cost the model's output."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from woqtool.calibration.job import Job
from woqtool.calibration.network import Network
from woqtool.calibration.products import Prepared
from woqtool.calibration.sensitivity import Effect, Observer
from woqtool.methods.gptq.hessians import hessian_observer
from woqtool.methods.gptq.solver import UNSORTED_GROUPS, Solver, is_usable
from woqtool.methods.mixed_bits.allocation import Choices, Costs
from woqtool.quant.layer import Layer

SAMPLED_ROWS = 256
SAMPLED_WEIGHTS = 1 << 18  # A wide layer has this many in fewer rows, but at least a quarter of those are sampled.
# At 2 bits errors are too large for a quadratic model. This factor was tuned on SmolLM2-135M's KL on held-out text.
INT2_PENALTY = 2.0


def measure_costs(job: Job, choices: Choices, calibrated: bool) -> Costs:
    """Returns the KL that each choice of each layer would add, summed over the swept tokens.

    If the layers will be `calibrated` rather than plainly rounded, the same sweep saves the Hessians for that."""
    network = job.network
    ends = [name for name, own in choices.items() if len(own) > 1 and network.sites[name].role != "linear"]
    effects: dict[str, Effect] = {}
    costs: dict[str, list[float]] = {}

    def add(name: str, x: Tensor, gradient: Tensor) -> None:
        if name not in choices:
            return
        if name not in effects:
            effects[name] = Effect(network.sites[name], network.products)
        effects[name].add(x, gradient)

    def finish_block(index: int) -> None:
        for name in [name for name in effects if index == 0 or name not in ends]:
            if own := _layer_costs(network, choices[name], effects.pop(name), calibrated):
                costs[name] = own

    for_solver = [hessian_observer(job)] if calibrated else []
    job.sweep([*for_solver, Observer(add, finish_block, ends)], "Measuring each width's effect")
    return costs


def in_context(job: Job, choices: Choices, alone: Costs) -> Costs:
    """Scales each layer's costs to its share of the KL that the rounded model really has: half of its error times the
    gradient there. Plain rounding needs this, since its errors are biased and add up across tokens and layers."""
    network = job.network
    errors: dict[str, Prepared] = {}
    shares = {name: 0.0 for name in alone if name in job.layers and network.sites[name].role == "linear"}

    def add(name: str, x: Tensor, gradient: Tensor) -> None:
        if name not in shares:
            return
        if name not in errors:
            rounded = network.rounded(job.layers[name]).rows(slice(None))
            errors[name] = network.products.prepare(rounded - network.original(name))
        shares[name] += float((network.products.multiply(x, errors[name]) * gradient).sum()) / 2

    job.sweep([Observer(add, lambda _: errors.clear())], "Measuring each layer's share of the loss", rounded=True)
    typical = max(sum(shares.values()), 0) / max(len(shares), 1)
    costs = dict(alone)
    for name in shares:
        base = alone[name][choices[name].index(job.layers[name])]
        share = max(shares[name], min(base, typical or base) / 2)  # A small share is mostly noise.
        if base > 0:
            costs[name] = [cost * share / base for cost in alone[name]]
    return costs


def _layer_costs(network: Network, choices: Sequence[Layer], effect: Effect, calibrated: bool) -> list[float] | None:
    """Returns the cost of each choice, or None if no signal reached the layer. It samples rows at evenly spaced
    quantiles of their importance, so that each sampled row counts alike."""
    if not is_usable(hessian := effect.inputs.hessian()):
        return None
    running = effect.rows.cpu().double().cumsum(0).numpy()
    sampled = int(np.clip(SAMPLED_WEIGHTS // len(hessian), SAMPLED_ROWS // 4, SAMPLED_ROWS))
    quantiles = (np.arange(sampled) + 0.5) / sampled * running[-1]
    rows, counts = np.unique(np.searchsorted(running, quantiles), return_counts=True)
    original = network.original(choices[0].name, rows)
    ordering = UNSORTED_GROUPS if any(choice.grid.keeps_column_order for choice in choices) else None
    solver = Solver(hessian, effect.inputs.tokens, network.products, quick=True, ordering=ordering)
    prepared = network.products.prepare(hessian)
    rounded = [choice for choice in choices if choice.grid.level_count]
    costs = dict.fromkeys(choices, 0.0)
    for choice in sorted(rounded, key=lambda choice: choice.grid.group_size):  # The Hessian is factored once per size.
        weight = solver.solve(original, choice.grid) if calibrated else network.round(choice, rows)
        error = torch.from_numpy(weight.dequantize()).to(network.device) - original
        row_costs = (network.products.multiply(error, prepared) * error).sum(1)
        row_costs *= INT2_PENALTY if choice.grid.level_count < 8 else 1
        if choice.grid.input_block:
            row_costs += original.square() @ effect.noise[choice.grid.input_block]
        costs[choice] = float(row_costs.cpu().numpy() @ counts) / sampled / 2
    return list(costs.values())
