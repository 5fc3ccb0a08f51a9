"""Which layers must share a width, and which sizes can be reached. It needs only the plan."""

import re
from collections.abc import Sequence
from dataclasses import replace

from woqtool.base.errors import InputError
from woqtool.quant.scheme import BITS
from woqtool.storage.checkpoint.format import EXPERTS, PackedLayer
from woqtool.storage.summary import bits_per_weight

# Runtimes fuse each of these families within a module, and all the experts of a block.
FUSED = (
    re.compile(r"([qkv](_proj|_lin)?|w[qkv]|query|key|value|q_a_proj|kv_a_proj_with_mqa)"),
    re.compile(r"((gate|up)(_proj)?|w[13]|wi_[01]|fc_[12])"),
)


def at_width(layer: PackedLayer, bits: int) -> PackedLayer:
    return replace(layer, grid=replace(layer.grid, bits=bits))


def fused_family(name: str) -> tuple[str, str]:
    """Equal for the modules that a runtime may fuse."""
    owner, _, leaf = name.rpartition(".")
    block, experts, _ = name.partition(EXPERTS)
    return (block, experts) if experts else (owner, next((x.pattern for x in FUSED if x.fullmatch(leaf)), leaf))


def widest_within(layers: Sequence[PackedLayer], target_bits: float) -> list[PackedLayer]:
    """The linears at the one width that comes closest from below."""
    for bits in reversed(BITS):
        uniform = [at_width(layer, bits) if layer.role == "linear" else layer for layer in layers]
        size = bits_per_weight(uniform)
        if size is None:
            raise InputError("--skip leaves no block linear for --target-bits to choose for. Narrow its patterns.")
        if size <= target_bits + 1e-9:
            return uniform
    raise InputError(
        f"--target-bits is {target_bits:g}, and int2 takes {size:.4f} with its scales and zero points. "
        "Raise it, or use a larger --group-size."
    )
