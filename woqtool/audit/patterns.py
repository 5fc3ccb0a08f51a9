"""Ways in which quantizers and kernels are known to go wrong, each as a change to a weight."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from woqtool.quant.floats import BF16, FLOAT_TYPES, to_float32
from woqtool.quant.weight import QuantizedWeight

REPAIRED = 0.7  # A pattern is named if undoing it leaves less than this share of the squared error.


@dataclass(frozen=True)
class Pattern:
    name: str
    description: str


ZEROS_OFF_BY_ONE = Pattern("zeros_off_by_one", "zero points are off by one")
ZEROS_IGNORED = Pattern("zeros_ignored", "zero points are ignored")
SCALES_SHIFTED = Pattern("scales_shifted", "scales are shifted by one group")
SCALES_MISREAD = Pattern("scales_misread", "bf16 and fp16 scales are confused")
NIBBLES_SWAPPED = Pattern("nibbles_swapped", "the two nibbles of each byte are swapped")
LAST_GROUP_DROPPED = Pattern("last_group_dropped", "the short last group is dropped")
TRANSPOSED = Pattern("transposed", "the weight is transposed")
QK_ROW_ORDER = Pattern("qk_row_order", "the rows of each head are not in the order that llama.cpp's RoPE expects")
NOT_CONVERTED = Pattern("not_converted", "it is as transformers has it, and llama.cpp expects it shifted or reordered")


def readings(weight: QuantizedWeight) -> Iterator[tuple[Pattern, NDArray[np.float32]]]:
    """Yields other values that the same bytes could be taken for.

    If a kernel's output fits one of them, it reads the weight that way. If the source fits one, the writer made
    the opposite mistake; so each pattern comes in both directions.
    """
    codes, scheme = weight.codes(), weight.grid
    zeros, scales = weight.per_input(weight.zero_points()), weight.per_input(weight.scales)
    for step in (1, -1):
        yield ZEROS_OFF_BY_ONE, (codes - (zeros + step)) * scales
        if weight.zeros is not None:
            yield ZEROS_OFF_BY_ONE, (codes - (zeros + step) % 2**scheme.bits) * scales
    yield ZEROS_IGNORED, codes * scales
    if weight.zeros is not None:
        yield ZEROS_IGNORED, (codes - np.float32(2 ** (scheme.bits - 1))) * scales
    for step in (1, -1):
        for axis in (1, None):  # within each row, or through the whole array
            yield SCALES_SHIFTED, (codes - zeros) * weight.per_input(np.roll(to_float32(weight.scales), step, axis))
    if scheme.scale_dtype != "fp32":
        other = FLOAT_TYPES["fp16"] if scheme.scale_dtype == "bf16" else BF16
        yield SCALES_MISREAD, (codes - zeros) * weight.per_input(weight.scales.view(other))
    stream = np.ascontiguousarray(weight.packed).view(np.uint8)
    yield NIBBLES_SWAPPED, replace(weight, packed=(stream << 4 | stream >> 4).view(np.int32)).dequantize()
    if weight.k % scheme.group_size:
        whole_groups = np.arange(weight.k) < weight.k - weight.k % scheme.group_size
        yield LAST_GROUP_DROPPED, (codes - zeros) * scales * whole_groups
