"""What vLLM's kernels for integer weights take, by its source. No export has been run there."""

from collections.abc import Sequence

from woqtool.checkpoint.format import Layer
from woqtool.formats.packing import common_group

GROUP_SIZES = (None, 32, 64, 128)  # None is per-channel


def refusal(linears: Sequence[Layer], asymmetric_widths: Sequence[int]) -> str | None:
    """Why it won't load these layers in a format whose zero points it takes at those widths, and the way out."""
    schemes = {layer.scheme for layer in linears}
    if any(scheme.bits not in (4, 8) for scheme in schemes):
        return "Its kernels take 4 and 8 bits. Use --bits 4 or --bits 8."
    if widths := [scheme.bits for scheme in schemes if not scheme.symmetric and scheme.bits not in asymmetric_widths]:
        return f"Its kernels take no asymmetric int{min(widths)} in this format. Use --scheme sym."
    if (size := common_group(linears)) not in GROUP_SIZES:
        return f"Its kernels have no groups of {size}. Use --group-size 32, 64, 128 or channel."
    return None
