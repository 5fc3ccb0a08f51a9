"""What vLLM's kernels for integer weights accept, from the source of version 0.36. No export was run there."""

from collections.abc import Sequence

from woqtool.formats.packing import common_group
from woqtool.storage.checkpoint.format import PackedLayer

GROUP_SIZES = (None, 32, 64, 128)  # None is per-channel
# The widths that vLLM's Marlin kernels accept, each with whether it is symmetric.
MARLIN_SCHEMES = ((4, True), (4, False), (8, True))


def gptq_refusal(linears: Sequence[PackedLayer]) -> str | None:
    """Returns why vLLM won't load these layers in the GPTQ format, with a remedy."""
    if any(layer.grid.bits not in (4, 8) or not layer.grid.symmetric for layer in linears):
        return "It takes this format only as symmetric int4 or int8. Use --format compressed-tensors."
    return group_refusal(linears)


def group_refusal(linears: Sequence[PackedLayer]) -> str | None:
    """Returns why vLLM can't be relied on for these layers' groups in any format, with a remedy."""
    if (size := common_group(linears)) not in GROUP_SIZES:
        return f"Its Marlin kernels have no groups of {size}. Use --group-size 32, 64, 128 or channel."
    return None


def humming_note(linears: Sequence[PackedLayer]) -> str | None:
    """Returns a note if vLLM, which loads compressed-tensors at every width, runs these widths on fewer machines."""
    if any((layer.grid.bits, layer.grid.symmetric) not in MARLIN_SCHEMES for layer in linears):
        return "vLLM runs int2, int3 and asymmetric int8 with its Humming kernels, which need an NVIDIA GPU."
    return None
