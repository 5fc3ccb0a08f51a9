"""A quantized weight on the CPU kernels."""

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.quant.floats import from_float32, to_float32
from woqtool.quant.scheme import GROUP_UNIT
from woqtool.quant.weight import QuantizedWeight

COMPUTE_TYPES = ("int8", "bf16", "fp32")
TWO_TERMS = "int8x2"  # each activation as the sum of two int8 terms: its rounded value, and the rounded residual


class Matrix:
    """A weight repacked for the kernels, at about its size in the file. The engines and the audit multiply by it."""

    def __init__(self, weight: QuantizedWeight, isa: str, compute: str, team: _native.ThreadTeam) -> None:
        scheme, scales = weight.grid, weight.scales.view(np.uint8)
        self.packed = _native.PackedMatrix(
            weight.packed, scales, weight.zeros, weight.k, scheme.bits, scheme.group_size, scheme.scale_dtype, team
        )
        self.isa, self.compute, self.team = isa, compute, team
        self.path = f"{isa} {compute}"

    def multiply(self, x: NDArray[np.float32], bias: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        """Maps [m, k] activations to [m, n] outputs."""
        out = np.empty((len(x), self.packed.shape[0]), np.float32)
        self.packed.multiply(x, bias, out, self.isa, self.compute, self.team)
        return out

    def rows(self, indices: NDArray[np.int64]) -> NDArray[np.float32]:
        out = np.empty((len(indices), self.packed.shape[1]), np.float32)
        self.packed.read_rows(indices, out, self.team)
        return out


def rounded_activations(x: NDArray[np.float32], compute: str, bits: int) -> NDArray[np.float32]:
    """Returns [m, k] activations as the kernels round them, before they multiply them by weights of so many bits."""
    if compute == "fp32":
        return x
    if compute == TWO_TERMS:
        first = rounded_activations(x, "int8", bits)
        return first + rounded_activations(x - first, "int8", bits)
    if compute == "bf16":
        return to_float32(from_float32(x, "bf16"))
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % GROUP_UNIT))).reshape(len(x), -1, GROUP_UNIT)
    largest = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), np.float32(2**-120))
    limit = 127 if bits > 4 else 128 - 2 ** (bits - 1)  # See `int8_limit` in the kernels.
    return (np.rint(blocks * (limit / largest)) * (largest / limit)).reshape(len(x), -1)[:, : x.shape[1]]
