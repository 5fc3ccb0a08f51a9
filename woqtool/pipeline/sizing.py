"""`--target-size`, a mix's size and `--target-bits`: the forms that each layer may take, and a choice that fits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from woqtool.base.errors import InputError
from woqtool.base.text import human_bytes
from woqtool.methods.mixed_bits.allocation import Forms, allocate
from woqtool.methods.mixed_bits.widths import at_width
from woqtool.methods.table import METHODS
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.block_types import MXFP4, TYPES, AnyLayer, BlockLayer
from woqtool.quant.scheme import BITS
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.checkpoint.plan import CheckpointPlan

if TYPE_CHECKING:
    from woqtool.pipeline.gguf_plan import GgufPlan

Plan = TypeVar("Plan", CheckpointPlan, "GgufPlan")
Costs = Mapping[str, Sequence[float]]  # of each layer's forms

GROUP_SIZES = (128, 64, 32)
# The longest that a run's facts can be in a checkpoint's header.
LONGEST_SOLVED = {"error": 99999.9999, "values": "0" * 16}
LONGEST_SETTINGS = {
    "calibration_tokens": 2**25,
    "calibration_digest": "0" * 16,
    "self_samples": 2**24,
    "tune_by": "model",
}


def forms_of(layers: Sequence[AnyLayer], settings: QuantizeSettings) -> Forms:
    if settings.target_bits is not None:
        linears = [layer for layer in layers if isinstance(layer, PackedLayer) and layer.role == "linear"]
        return {layer.name: [at_width(layer, bits) for bits in BITS] for layer in linears}
    return {layer.name: sorted(_forms(layer, settings), key=lambda form: form.nbytes) for layer in layers}


def _forms(layer: AnyLayer, settings: QuantizeSettings) -> Sequence[AnyLayer]:
    if layer.role != "linear" and settings.head_bits != "auto":
        return [layer]
    if isinstance(layer, BlockLayer):
        return list(dict.fromkeys(layer.of_kind(kind) for kind in TYPES.values() if layer.unit % kind.block_size == 0))
    sizes = [size for size in GROUP_SIZES if layer.k % size == 0 and settings.group_size == "auto"]
    schemes = [
        replace(layer.grid, bits=bits, group_size=size, symmetric=settings.scheme == "sym")
        for bits in BITS
        for size in sizes or [layer.grid.group_size]
    ]
    return [replace(layer, grid=scheme) for scheme in schemes]


def reachable(plan: Plan, settings: QuantizeSettings) -> tuple[int, int]:
    """The least and the most that the file can take."""
    forms = forms_of(plan.layers, settings)
    least, most = (
        _final_bytes(_with(plan, {name: own[end] for name, own in forms.items()}), settings) for end in (0, -1)
    )
    return least, most


def target_of(plan: Plan, settings: QuantizeSettings) -> int:
    if settings.target_size is not None or isinstance(plan, CheckpointPlan):
        return settings.target_size or 0
    return plan.in_mix(str(settings.gguf_type), settings.head_bits != "auto").file_bytes


def fitted(plan: Plan, settings: QuantizeSettings, costs: Costs) -> Plan:
    """Without `costs`, all layers are taken to matter alike."""
    forms = forms_of(plan.layers, settings)
    if settings.target_bits is not None:
        weights = sum(own[0].n * own[0].k for own in forms.values())
        return _with(plan, allocate(forms, costs, math.floor(settings.target_bits * weights / 8 + 1e-6)))
    target, least = target_of(plan, settings), reachable(plan, settings)[0]
    if target < least:
        ways = ["a larger --group-size"] if isinstance(plan, CheckpointPlan) else []
        ways += ["no --head-bits"] if settings.head_bits != "auto" else []
        ways += ["no --skip"] if settings.skip else []
        raise InputError(
            f"The smallest file that these settings can make takes {human_bytes(least)} ({least:,} bytes), and "
            f"--target-size is {human_bytes(target)}. Raise it{', or use ' + ' or '.join(ways) if ways else ''}."
        )
    budget = sum(own[0].nbytes for own in forms.values()) + target - least
    forms, costs = _keeping_mxfp4(forms, costs, budget)
    smallest = sum(own[0].nbytes for own in forms.values())
    while True:  # the header and the padding grow a little with the layers
        chosen = allocate(forms, costs, budget)
        if (excess := _final_bytes(result := _with(plan, chosen), settings) - target) <= 0:
            return result
        budget = max(sum(layer.nbytes for layer in chosen.values()) - excess, smallest)


def _keeping_mxfp4(forms: Forms, costs: Costs, budget: int) -> tuple[Forms, Costs]:
    """Where the budget holds all of the source's MXFP4 experts as they are, that becomes their only form."""
    kept = {name: own[-1:] for name, own in forms.items() if isinstance(own[-1], BlockLayer) and own[-1].kind == MXFP4}
    narrowed = {**forms, **kept}
    if sum(own[0].nbytes for own in narrowed.values()) > budget:
        return forms, costs
    return narrowed, {name: own for name, own in costs.items() if name not in kept}


def _with(plan: Plan, chosen: Mapping[str, Any]) -> Plan:
    return replace(plan, layers=[chosen.get(layer.name, layer) for layer in plan.layers])


def _final_bytes(plan: Plan, settings: QuantizeSettings) -> int:
    """At most, once the run has added its facts."""
    if not isinstance(plan, CheckpointPlan):
        return plan.file_bytes
    solved = {layer.name: LONGEST_SOLVED for layer in plan.layers if METHODS[settings.method].module}
    return replace(plan, solved=solved, settings={**plan.settings, **LONGEST_SETTINGS}).file_bytes
