"""`--target-size`, a mix's size and `--target-bits`: the forms that each layer may take, and a choice that fits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from woqtool.checkpoint.format import Layer
from woqtool.checkpoint.writer import Manifest
from woqtool.errors import InputError
from woqtool.formats.gguf.types import TYPES, AnyLayer, BlockLayer
from woqtool.methods.mixed_bits.allocation import Forms, allocate
from woqtool.methods.mixed_bits.widths import at_width
from woqtool.methods.table import METHODS
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.scheme import BITS
from woqtool.text import human_bytes

if TYPE_CHECKING:
    from woqtool.pipeline.gguf_plan import GgufPlan

Plan = TypeVar("Plan", Manifest, "GgufPlan")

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
        linears = [layer for layer in layers if isinstance(layer, Layer) and layer.role == "linear"]
        return {layer.name: [at_width(layer, bits) for bits in BITS] for layer in linears}
    return {layer.name: sorted(_forms(layer, settings), key=lambda form: form.nbytes) for layer in layers}


def _forms(layer: AnyLayer, settings: QuantizeSettings) -> Sequence[AnyLayer]:
    if layer.role != "linear" and settings.head_bits != "auto":
        return [layer]
    if isinstance(layer, BlockLayer):
        return [replace(layer, kind=kind) for kind in TYPES.values() if layer.unit % kind.block_size == 0]
    sizes = [size for size in GROUP_SIZES if layer.k % size == 0 and settings.group_size == "auto"]
    schemes = [
        replace(layer.scheme, bits=bits, group_size=size, symmetric=settings.scheme == "sym")
        for bits in BITS
        for size in sizes or [layer.scheme.group_size]
    ]
    return [replace(layer, scheme=scheme) for scheme in schemes]


def reachable(plan: Plan, settings: QuantizeSettings) -> tuple[int, int]:
    """The least and the most that the file can take."""
    forms = forms_of(plan.layers, settings)
    least, most = (
        _final_bytes(_with(plan, {name: own[end] for name, own in forms.items()}), settings) for end in (0, -1)
    )
    return least, most


def target_of(plan: Plan, settings: QuantizeSettings) -> int:
    if settings.target_size is not None or isinstance(plan, Manifest):
        return settings.target_size or 0
    return plan.in_mix(str(settings.gguf_type), settings.head_bits != "auto").file_bytes


def fitted(plan: Plan, settings: QuantizeSettings, costs: Mapping[str, Sequence[float]]) -> Plan:
    """Without `costs`, all layers are taken to matter alike."""
    forms = forms_of(plan.layers, settings)
    if settings.target_bits is not None:
        weights = sum(own[0].n * own[0].k for own in forms.values())
        return _with(plan, allocate(forms, costs, math.floor(settings.target_bits * weights / 8 + 1e-6)))
    target, least = target_of(plan, settings), reachable(plan, settings)[0]
    if target < least:
        ways = ["a larger --group-size"] if isinstance(plan, Manifest) else []
        ways += ["no --head-bits"] if settings.head_bits != "auto" else []
        ways += ["no --skip"] if settings.skip else []
        raise InputError(
            f"The smallest file that these settings can make takes {human_bytes(least)} ({least:,} bytes), and "
            f"--target-size is {human_bytes(target)}. Raise it{', or use ' + ' or '.join(ways) if ways else ''}."
        )
    smallest = sum(own[0].nbytes for own in forms.values())
    budget = smallest + target - least
    while True:  # the header and the padding grow a little with the layers
        chosen = allocate(forms, costs, budget)
        if (excess := _final_bytes(result := _with(plan, chosen), settings) - target) <= 0:
            return result
        budget = max(sum(layer.nbytes for layer in chosen.values()) - excess, smallest)


def _with(plan: Plan, chosen: Mapping[str, Any]) -> Plan:
    return replace(plan, layers=[chosen.get(layer.name, layer) for layer in plan.layers])


def _final_bytes(plan: Plan, settings: QuantizeSettings) -> int:
    """At most, once the run has added its facts."""
    if not isinstance(plan, Manifest):
        return plan.file_bytes
    solved = {layer.name: LONGEST_SOLVED for layer in plan.layers if METHODS[settings.method].module}
    return replace(plan, solved=solved, settings={**plan.settings, **LONGEST_SETTINGS}).file_bytes
