"""Chooses each layer's grid so that the file fills `--target-size`, a mix's size or `--target-bits`."""

import math
from collections.abc import Sequence

from woqtool.base.errors import InputError
from woqtool.base.progress import notice_once
from woqtool.base.text import human_bytes
from woqtool.methods.mixed_bits.allocation import Choices, Costs, allocate
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.gguf.table import MXFP4
from woqtool.quant.layer import bits_per_weight
from woqtool.quant.scheme import BITS
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.plan import Plan


def choices_of(plan: Plan, settings: QuantizeSettings) -> Choices:
    """Returns each layer's grids, smallest first. Only a size chooses the head's and the embedding's grids, and only if
    --head-bits hasn't set them."""
    return {
        name: sorted(plan.choices(name), key=lambda choice: choice.nbytes)
        if layer.role == "linear" or settings.head_bits == "auto"
        else [layer]
        for name, layer in plan.layers.items()
        if layer.role == "linear" or settings.is_sized
    }


def reachable(plan: Plan, settings: QuantizeSettings) -> tuple[int, int]:
    """Returns the smallest and the largest size that the file can have, in bytes."""
    choices = choices_of(plan, settings).values()
    smallest, largest = (plan.with_layers(layers[end] for layers in choices) for end in (0, -1))
    return smallest.most_bytes, largest.most_bytes


def require_reachable(plan: Plan, settings: QuantizeSettings) -> None:
    (least, most), target = reachable(plan, settings), plan.target_bytes or 0
    if most < 0.99 * (settings.target_size or 0):
        notice_once(f"The largest file that these settings can make takes {human_bytes(most)}, so it will be that.")
    if target < least:
        ways = ["a larger --group-size"] if "group_size" in plan.settings else []
        ways += ["no --head-bits"] if settings.head_bits != "auto" else []
        ways += ["no --skip"] if settings.skip else []
        raise InputError(
            f"The smallest file that these settings can make takes {human_bytes(least)} ({least:,} bytes), and "
            f"--target-size is {human_bytes(target)}. Raise it{', or use ' + ' or '.join(ways) if ways else ''}."
        )


def expected_bytes(plan: Plan, settings: QuantizeSettings) -> int:
    """Returns about how large the file will be, also before its size is fitted."""
    return plan.file_bytes if plan.target_bytes is None else min(plan.target_bytes, reachable(plan, settings)[1])


def fitted(plan: Plan, settings: QuantizeSettings, costs: Costs) -> Plan:
    """Returns the plan with the grids that cost least within its size. Without `costs`, all layers matter alike."""
    choices = choices_of(plan, settings)
    if plan.target_bytes is None:
        weights = sum(plan.layers[name].n * plan.layers[name].k for name in choices)
        budget = math.floor((settings.target_bits or 0) * weights / 8 + 1e-6)
        return plan.with_layers(allocate(choices, costs, budget, plan.sharing_key))
    budget = _least_bytes(choices) + plan.target_bytes - reachable(plan, settings)[0]
    choices, costs = _keeping_mxfp4(choices, costs, budget)
    while True:  # The header and the padding grow a little with the layers.
        chosen = allocate(choices, costs, budget, plan.sharing_key)
        result = plan.with_layers(chosen)
        if (excess := result.most_bytes - plan.target_bytes) <= 0:
            return result
        budget = max(sum(layer.nbytes for layer in chosen) - excess, _least_bytes(choices))


def widest_within(layers: Sequence[PackedLayer], target_bits: float) -> list[PackedLayer]:
    """Returns the layers with all linears at the one width that comes closest to `target_bits` from below."""
    for bits in reversed(BITS):
        uniform = [layer.with_scheme(bits=bits) if layer.role == "linear" else layer for layer in layers]
        size = bits_per_weight(uniform)
        if size is None:
            raise InputError("--skip leaves no block linear for --target-bits to choose for. Narrow its patterns.")
        if size <= target_bits + 1e-9:
            return uniform
    raise InputError(
        f"--target-bits is {target_bits:g}, and int2 takes {size:.4f} with its scales and zero points. "
        "Raise it, or use a larger --group-size."
    )


def _keeping_mxfp4(choices: Choices, costs: Costs, budget: int) -> tuple[Choices, Costs]:
    """If the budget holds all of the source's MXFP4 experts as they are, that becomes their only choice."""
    kept = {name: layers[-1:] for name, layers in choices.items() if layers[-1].grid == MXFP4}
    if _least_bytes({**choices, **kept}) > budget:
        return choices, costs
    return {**choices, **kept}, {name: own for name, own in costs.items() if name not in kept}


def _least_bytes(choices: Choices) -> int:
    return sum(layers[0].nbytes for layers in choices.values())
