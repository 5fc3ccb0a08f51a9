"""woq's own grids: evenly spaced integer codes, with a scale and a zero point for each group of inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.base.errors import InputError
from woqtool.quant.distance import Distance, energy
from woqtool.quant.floats import FLOAT_NAMES, FLOAT_TYPES, contiguous, to_float32
from woqtool.quant.grid import Arrays, Feedback, Floats, Grid, Tolerance, Weight, not_finite
from woqtool.quant.packing import packed_words
from woqtool.quant.weight import QuantizedWeight, from_codes

BITS = (2, 3, 4, 8)
SCHEMES = ("asym", "sym")
SYM_RANGES = ("full", "restricted")
GROUP_UNIT = 32
# How many scales a search tries for each group, and how many sweeps then refit the scales and move single codes.
# Both were chosen by SmolLM2-135M's KL on held-out calibration text, at int3.
TRIALS_AND_SWEEPS = {"full": (2, 4), "quick": (1, 0)}
# The relative precision and the smallest value of each type of scale.
SCALE_LIMITS = {"bf16": (2**-8, 2**-126), "fp16": (2**-11, 2**-24), "fp32": (2**-21, 2**-126)}
MOST_FP16_GROWTH = 1.5  # A layer with fp16 scales may have this many times the error that exact scales would leave.


@dataclass(frozen=True)
class Scheme(Grid):
    """A value is (code - zero) * scale. Per-channel is `group_size == k`."""

    bits: int
    group_size: int
    symmetric: bool
    scale_dtype: str
    sym_range: str = "full"  # whether a symmetric scheme uses its most negative code. Decoding doesn't depend on it

    @property
    def name(self) -> str:
        return "sym" if self.symmetric else "asym"

    @property
    def code_range(self) -> str:
        """The kernels' name for the codes that are used: asym, full or restricted."""
        return self.sym_range if self.symmetric else "asym"

    @property
    def level_count(self) -> int:
        return 1 << self.bits

    @property
    def fp16_steps(self) -> int:
        return self.level_count if self.scale_dtype == "fp16" else 0

    def groups(self, k: int) -> int:
        return -(-k // self.group_size)

    def nbytes(self, n: int, k: int) -> int:
        zero_points = 0 if self.symmetric else 4 * packed_words(n, self.bits)
        scales = n * FLOAT_TYPES[self.scale_dtype].itemsize
        return 4 * n * packed_words(k, self.bits) + (scales + zero_points) * self.groups(k)

    def describe(self) -> dict[str, Any]:
        return {"bits": self.bits, "group_size": self.group_size, "scheme": self.name, "scale_dtype": self.scale_dtype}

    def round(self, name: str, values: NDArray[Any], isa: str, team: _native.ThreadTeam) -> QuantizedWeight:
        values = contiguous(values if values.dtype in FLOAT_NAMES else to_float32(values))
        n, k = values.shape
        packed = np.empty((n, packed_words(k, self.bits)), np.int32)
        scales = np.empty((n, self.groups(k)), FLOAT_TYPES[self.scale_dtype])
        zeros = None if self.symmetric else np.empty(scales.shape, np.uint8)
        data, dtype, scale_bytes = values.view(np.uint8), FLOAT_NAMES[values.dtype], scales.view(np.uint8)
        status = _native.round_to_nearest(data, dtype, *self._for_kernels, packed, scale_bytes, zeros, isa, team)
        if status is _native.RoundStatus.WEIGHT_NOT_FINITE:
            raise not_finite(name)
        if status is _native.RoundStatus.SCALE_TOO_LARGE:
            way_out = "Use --scale-dtype bf16, or" if self.scale_dtype == "fp16" else "Check the source, or"
            raise InputError(f"{name} needs a scale too large for {self.scale_dtype}. {way_out} --skip the layer.")
        return QuantizedWeight(self, k, packed, scales, zeros)

    def search(self, values: Floats, feedback: Feedback, quick: bool, isa: str, team: _native.ThreadTeam) -> Weight:
        n, k = values.shape
        codes = np.empty((n, k), np.uint8)
        scales = np.empty((n, self.groups(k)), np.float32)
        zeros = np.empty(scales.shape, np.uint8)
        effort = TRIALS_AND_SWEEPS["quick" if quick else "full"]
        _native.search(values, *feedback, *self._for_kernels, *effort, codes, scales, zeros, isa, team)
        return from_codes(self, codes, scales, zeros)

    def weight(self, arrays: Arrays, k: int) -> QuantizedWeight:
        scales = arrays["scales"].view(FLOAT_TYPES[self.scale_dtype])
        return QuantizedWeight(self, k, arrays["packed"], scales, None if self.symmetric else arrays["zeros"])

    def tolerance(self, source: Floats, error: Floats) -> Tolerance:
        """A group's error is measured by the largest absolute error of its weights."""
        starts = np.arange(0, source.shape[1], self.group_size)
        above = np.maximum(np.maximum.reduceat(source, starts, axis=1), 0)
        below = np.maximum(-np.minimum.reduceat(source, starts, axis=1), 0)
        half = self.level_count // 2
        if self.symmetric:
            step = np.maximum(above, below) / (half if self.sym_range == "full" else half - 1)
        else:
            step = (above + below) / (2 * half - 1)
        bounds = step / 2
        if self.code_range == "full":  # The side with one code fewer is clipped.
            bounds = np.maximum(bounds, np.minimum(above, below) - (half - 1) * step)
        precision, smallest = SCALE_LIMITS[self.scale_dtype]
        bounds = 1.01 * bounds + 2 * half * (precision * step + smallest)  # A scale that was rounded down clips too.
        squared_error = energy(step) * source.shape[1] / step.shape[1] / 12
        return Tolerance(squared_error, np.maximum.reduceat(np.abs(error), starts, axis=1), bounds)

    def beyond_rounding(self, distance: Distance) -> str | None:
        return self.describe_error(distance) if distance.strays else None

    def describe_error(self, distance: Distance) -> str:
        expected = (distance.explained / (distance.source or 1)) ** 0.5
        return (
            f"The stored values are {distance.relative:.1%} from the source, and int{self.bits} {self.name} "
            f"rounding explains about {expected:.1%}"
        )

    def require_no_underflow(self, name: str, rounded_to: Callable[[Grid], Distance]) -> None:
        if rounded_to(self).relative > MOST_FP16_GROWTH * rounded_to(replace(self, scale_dtype="fp32")).relative:
            raise InputError(f"{name} needs scales too small for fp16. Use --scale-dtype bf16, or --skip the layer.")

    @property
    def _for_kernels(self) -> tuple[int, int, str, str]:
        return self.bits, self.group_size, self.code_range, self.scale_dtype


def resolve_group_size(requested: int | str, k: int) -> int:
    """`auto` prefers a size that divides k, because other runtimes refuse a short last group."""
    if requested == "channel":
        return k
    if requested == "auto":
        return next((size for size in (128, 64, 32) if k % size == 0), 32)
    return int(requested)
