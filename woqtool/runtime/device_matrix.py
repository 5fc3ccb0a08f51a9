"""Weights on a SYCL device, in the layout that kernels/sycl/linear.h describes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.quant.floats import FLOAT_NAMES, FLOAT_TYPES, contiguous
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import sycl

LANES = 32  # rows in a panel
PART_BYTES = 1 << 28  # A weight is uploaded in parts of at most this size, which bounds its copy on the host.

Bias = NDArray[np.float32] | None


def packed_bytes(n: int, k: int, scheme: Scheme) -> int:
    grid = FLOAT_TYPES[scheme.scale_dtype].itemsize + (not scheme.symmetric)
    return _padded(n) * (_padded(k) * scheme.bits // 8 + scheme.groups(k) * grid)


def dense_bytes(n: int, k: int, itemsize: int) -> int:
    return _padded(n) * _padded(k) * itemsize


def upload_packed(device: sycl.Device, weight: QuantizedWeight, bias: Bias = None) -> list[Any]:
    """Returns the uploaded parts, from which the SYCL module builds a Linear."""
    scheme, k = weight.grid, weight.k

    def part(rows: slice) -> Any:
        some = weight.rows(rows)
        words = _in_panels(some.packed.view(np.uint32), _padded(k) * scheme.bits // 32)
        scales = _in_panels(some.scales.view(f"u{some.scales.itemsize}")).view(np.uint8)
        zeros = None if some.zeros is None else _in_panels(some.zeros)
        arrays = (words, scales, zeros, None if bias is None else bias[rows])
        layout = (some.n, k, scheme.bits, scheme.group_size, scheme.scale_dtype)
        return sycl.library().upload(device.handle, *arrays, *layout)

    return [part(rows) for rows in _part_rows(device, weight.n, packed_bytes(LANES, k, scheme))]


def upload_dense(device: sycl.Device, values: NDArray[Any], bias: Bias) -> list[Any]:
    (n, k), size = values.shape, values.itemsize

    def part(rows: slice) -> Any:
        some = np.pad(contiguous(values[rows]).view(f"u{size}"), ((0, 0), (0, _padded(k) - k)))
        arrays = (_in_panels(some.view(np.uint32)), None, None, None if bias is None else bias[rows])
        return sycl.library().upload(device.handle, *arrays, len(some), k, 8 * size, k, FLOAT_NAMES[values.dtype])

    return [part(rows) for rows in _part_rows(device, n, dense_bytes(LANES, k, size))]


def _padded(count: int) -> int:
    return -(-count // LANES) * LANES


def _part_rows(device: sycl.Device, n: int, panel_bytes: int) -> list[slice]:
    step = max(1, min(device.largest_allocation, PART_BYTES) // panel_bytes) * LANES
    return [slice(start, start + step) for start in range(0, n, step)]


def _in_panels(array: NDArray[Any], width: int | None = None) -> NDArray[Any]:
    """Rearranges [n, columns] into [panels, width, 32], padded with zeros."""
    n, columns = array.shape
    padded = np.pad(array, ((0, _padded(n) - n), (0, (width or columns) - columns)))
    return np.ascontiguousarray(padded.reshape(-1, LANES, width or columns).transpose(0, 2, 1))


class DeviceMatrix:
    """A Matrix whose weight is on a SYCL device. Its inputs and outputs stay on the host."""

    def __init__(self, weight: QuantizedWeight, device: sycl.Device, compute: str) -> None:
        self._linear = sycl.library().Linear(device.handle, upload_packed(device, weight), compute)
        self._scratch = device.scratch
        self.compute = compute
        self.path = f"sycl {compute}"

    def multiply(self, x: NDArray[np.float32], bias: Bias = None) -> NDArray[np.float32]:
        out = np.empty((len(x), self._linear.outputs), np.float32)
        self._scratch.multiply(self._linear, x, out)
        return out if bias is None else np.add(out, bias, out=out)

    def rows(self, indices: NDArray[np.int64]) -> NDArray[np.float32]:
        out = np.empty((len(indices), self._linear.inputs), np.float32)
        self._scratch.read_rows(self._linear, indices.astype(np.int32), out)
        return out
