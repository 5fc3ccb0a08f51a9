"""A quantized weight on the CPU kernels."""

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.quant.weight import QuantizedWeight


def repack(weight: QuantizedWeight, executor: _native.Executor) -> _native.PackedMatrix:
    """From the file's layout to the kernels', which is about the same size."""
    scheme = weight.scheme
    scales = weight.scales.view(np.uint8)
    return _native.PackedMatrix(
        weight.packed,
        scales,
        weight.zeros,
        weight.k,
        scheme.bits,
        scheme.group_size,
        scheme.scale_dtype,
        executor,
    )


def multiply(
    matrix: _native.PackedMatrix,
    x: NDArray[np.float32],
    bias: NDArray[np.float32] | None,
    isa: str,
    compute: str,
    executor: _native.Executor,
) -> NDArray[np.float32]:
    """[m, k] to [m, n]. Every product that Python asks of the kernels goes through here."""
    out = np.empty((len(x), matrix.shape[0]), np.float32)
    matrix.multiply(x, bias, out, isa, compute, executor)
    return out
