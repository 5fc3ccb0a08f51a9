"""The `kernel` stage: does a kernel compute what a float product of the stored values does?"""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.audit import patterns
from woqtool.audit.checkpoint.weights import SAMPLE_ROWS, Verdict
from woqtool.quant.distance import energy
from woqtool.quant.floats import to_float32
from woqtool.quant.grid import Floats
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import matrix as kernels
from woqtool.runtime.device_matrix import DeviceMatrix
from woqtool.runtime.hardware import usable_isas
from woqtool.runtime.options import Runtime

BATCHES = (1, 6, 41)  # These token counts test decoding, a small batch, and the large-M path with a ragged tile.
# The tolerance is relative to |x| * |weights|. fp32 sums of even 10^5 terms stay well below; a lost term is far above.
TOLERANCE = 2e-5
UNDERFLOW = 1e-30  # a row of zeros may have the smallest scale, where fp32 keeps no precision


def product(x: Floats, values: Floats) -> Floats:
    return (torch.from_numpy(np.ascontiguousarray(x)) @ torch.from_numpy(values).T).numpy()


@functools.lru_cache(4)
def noise(k: int) -> Floats:
    """Returns random inputs that stand in for real activations, and are heavy-tailed as those are."""
    return np.random.default_rng(0).standard_t(3, (sum(BATCHES), k)).astype(np.float32)


class KernelCheck:
    """Compares a kernel's output for one layer with a float product of the stored values, a run of rows at a time."""

    def __init__(self, weight: QuantizedWeight, x: Floats, runtime: Runtime, role: str) -> None:
        self._weight = weight
        self._x = np.ascontiguousarray(x[np.linspace(0, len(x) - 1, sum(BATCHES)).astype(int)])
        self._runtime = runtime
        self._matrix = runtime.matrix(weight, runtime.compute_for(role), beside_torch=True)
        self._actual = self._run(self._matrix)
        self._size = self._error = 0.0
        self._first_wrong: slice | None = None
        self._lookup_wrong = False
        self._looked_up = role == "embedding"

    def add(self, rows: Any, stored: Floats) -> None:
        expected, wrong = self._judge(self._actual[:, rows], stored, rows, self._matrix.compute)
        self._size += energy(expected)
        self._error += energy(self._actual[:, rows] - expected)
        if wrong.any() and self._first_wrong is None:
            start = rows.start + int(wrong.any(axis=0).argmax())
            self._first_wrong = slice(start, start + SAMPLE_ROWS)
        if self._looked_up and np.isfinite(stored).all():
            found = self._matrix.rows(np.arange(rows.start, rows.stop, dtype=np.int64))
            self._lookup_wrong |= not np.allclose(found, stored, rtol=1e-6, atol=0)

    def verdict(self) -> Verdict | None:
        """Returns None for a healthy kernel."""
        rows = self._first_wrong
        if rows is None:
            return ("An embedding lookup doesn't return the stored values.", None) if self._lookup_wrong else None
        runtime, compute = self._runtime, self._matrix.compute
        sample = self._weight.rows(rows)
        stored, actual = sample.dequantize(), self._actual[:, rows]
        tokens = self._judge(actual, stored, rows, compute)[1].any(axis=1)  # one path of the kernel may be right
        x = kernels.rounded_activations(self._x, compute, sample.grid.bits)[tokens]
        misfits = [(energy(actual[tokens] - product(x, values)), found) for found, values in patterns.readings(sample)]
        best, found = min(misfits, key=lambda fit: fit[0])
        pattern = found if best < 0.01 * energy(actual[tokens] - product(x, stored)) else None

        on_cpu = [replace(runtime, device="cpu", isa=isa) for isa in usable_isas()]
        others = [(runtime, other) for other in kernels.COMPUTE_TYPES if other != compute]
        others += [(other, compute) for other in on_cpu if other != runtime]
        matrices = [where.matrix(sample, how, beside_torch=True) for where, how in others]
        right = [m.path for m in matrices if not self._judge(self._run(m), stored, rows, m.compute)[1].any()]
        percent = 100 * math.sqrt(self._error / (self._size or 1))
        fault = f"The {self._matrix.path} kernel's output is {percent:.3g}% from a float product of the stored values"
        advice = f"It is right with {', '.join(right)}." if right else "No other kernel here is right."
        return f"{fault}{f': {pattern.description}' if pattern else ''}. {advice}", pattern

    def _run(self, matrix: kernels.Matrix | DeviceMatrix) -> Floats:
        return np.concatenate([matrix.multiply(x) for x in np.split(self._x, np.cumsum(BATCHES)[:-1])])

    def _judge(self, actual: Floats, stored: Floats, rows: slice, compute: str) -> tuple[Floats, NDArray[np.bool_]]:
        """Returns the expected output, allowing for rounded activations, and a mask of where `actual` misses it."""
        expected = product(kernels.rounded_activations(self._x, compute, self._weight.grid.bits), stored)
        scheme, scales = self._weight.grid, to_float32(self._weight.scales[rows]).astype(np.float64)
        # Kernels sum raw codes and take the zero point off afterwards, so their rounding scales with both.
        reach = np.linalg.norm(scales, axis=1) * math.sqrt(min(scheme.group_size, self._weight.k)) * 2**scheme.bits
        tolerance = TOLERANCE * np.outer(np.linalg.norm(self._x, axis=1), reach) + UNDERFLOW
        return expected, ~(np.abs(actual - expected) <= tolerance) & np.isfinite(expected)
