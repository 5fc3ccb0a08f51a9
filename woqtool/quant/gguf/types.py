"""The size and the expected rounding error of every GGUF type, including those that woq can't write.

Rounding Gaussian weights to b bits, scales included, leaves a relative error of about 2 ** (1 - b). The bounds are
multiples of that error, with a margin above the worst of llama-quantize's files of GPT-2 and SmolLM2, in every type.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.base.errors import InputError
from woqtool.quant.distance import Distance, energy
from woqtool.quant.floats import FLOAT_TYPES, contiguous, from_float32, to_float32
from woqtool.quant.grid import LARGEST_FP16, Floats, Grid, Rows, Tolerance, Weight, not_finite

TENSOR_BOUND, STRETCH_BOUND = 3.0, 2.75  # in multiples of the expected error
LEAST_BITS = 2.1  # Below this, rounding leaves too little of a weight for those bounds.
STRETCH = 32  # This many consecutive weights are judged together.
FLOAT_STEP, LEAST_FP16 = 2**-8 + 2**-10, 2**-24  # A float may have been rounded both to bf16 and to fp16.
MOST_F16_ERROR = 0.02  # The audit lets Q8_0 be about this far from its source.
OUT_OF_RANGE_ADVICE = "Leave out --gguf-type. For a GGUF, also --skip that layer, and then use `woq export`."


@dataclass(frozen=True)
class GgufType(Grid):
    name: str
    block_size: int
    block_bytes: int
    group_size: int = 32
    file_type: str | None = None  # llama.cpp's name for a file that is mostly of this type, if it isn't `name`
    fallback: str | None = None  # the type that llama-quantize takes for a row that is no multiple of the block
    # fp16 scales can't represent weights below this. Where part of a tensor is that small, such as a dead expert or the
    # rows of unused tokens, its error counts only towards that of the whole tensor.
    least_weight = 2**-20
    clips_outliers: ClassVar[bool] = False  # If so, the values shrink by up to the square of their relative error.

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def input_block(self) -> int:
        return self.block_size

    @property
    def expected_error(self) -> float:
        """The error that rounding leaves, relative to the weight's size."""
        return 2 ** (1 - self.bits)

    def nbytes(self, n: int, k: int) -> int:
        return n * k // self.block_size * self.block_bytes

    def describe(self) -> dict[str, Any]:
        return {"type": self.name}

    def round(self, name: str, values: NDArray[Any], isa: str, team: _native.ThreadTeam) -> Weight:
        raise NotImplementedError(f"woq can't round to {self.name}")

    def tolerance(self, source: Floats, error: Floats) -> Tolerance:
        """A stretch is measured by its median error, since an importance matrix may sacrifice any single weight. The
        median is relative to the block's largest weight, or to the mean of that over all blocks if it is larger."""
        sizes = np.abs(source).reshape(-1, self.block_size).max(1, keepdims=True)
        # fp16 rounds the scale of a block whose largest weight is below this by a quarter or more.
        coarse = max(self.least_weight, 2 * LEAST_FP16 * self.fp16_steps)
        stretches = np.abs(error).reshape(len(sizes), -1, STRETCH) if self.block_size % STRETCH == 0 else None
        medians = np.zeros_like(sizes) if stretches is None else np.sort(stretches)[..., STRETCH // 2]
        bound = STRETCH_BOUND * self.expected_error if self.bits >= 4 else 2
        errors = medians / np.maximum(sizes, max(sizes.mean(), coarse))
        return Tolerance(self.expected_error**2 * energy(source), errors, bound)

    def beyond_rounding(self, distance: Distance) -> str | None:
        expected = self.expected_error
        if self.bits < LEAST_BITS:
            return self.beyond_calibration(distance)
        if not distance.relative <= TENSOR_BOUND * expected:
            return (
                f"Its values are {distance.relative:.1%} from the source, and {self.name} explains about {expected:.1%}"
            )
        if distance.strays:
            return f"A stretch of its values is further from the source than {self.name} explains"
        clipped = distance.relative**2 if self.clips_outliers and distance.gain < 1 else 0
        if abs(distance.gain - 1) > expected / 4 + 2 * expected**2 + clipped:
            return f"Its values are {distance.gain:.3g} times the source's"
        return self.beyond_calibration(distance)

    def beyond_calibration(self, distance: Distance) -> str | None:
        """Says how a weight is further from its source than any method moves one, or returns None if it isn't."""
        if distance.lost_rows:
            return f"{distance.lost_rows:,} of its rows have nothing of the source's left in them"
        if distance.is_related if self.bits < LEAST_BITS else distance.keeps_source:
            return None
        return f"Its values are {distance.relative:.1%} from the source, which no method explains"

    def require_no_underflow(self, name: str, rounded_to: Callable[[Grid], Distance]) -> None:
        """A tensor is refused if plain rounding would leave it further from its source than the audit allows."""
        distance = rounded_to(self)
        if distance.relative > MOST_F16_ERROR if self == F16 else self.beyond_rounding(distance):
            fits_f16 = rounded_to(F16).relative <= MOST_F16_ERROR
            advice = f"Keep it in F16 with --skip {name.removesuffix('.weight')}" if fits_f16 else OUT_OF_RANGE_ADVICE
            raise InputError(
                f"{name} is too small for the 16-bit floats of {self.name}, which would move it by "
                f"{distance.relative:.0%}. {advice}"
            )


@dataclass(frozen=True, kw_only=True)
class FloatType(GgufType):
    dtype: str

    @property
    def fp16_steps(self) -> int:
        return int(self.dtype == "fp16")

    def round(self, name: str, values: NDArray[Any], isa: str, team: _native.ThreadTeam) -> "FloatWeight":
        return FloatWeight(self, self.convert(name, values))

    def convert(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        return from_float32(in_range(name, values, LARGEST_FP16 if self.dtype == "fp16" else np.inf), self.dtype)

    def tolerance(self, source: Floats, error: Floats) -> Tolerance:
        return Tolerance(0, np.abs(error), FLOAT_STEP * np.abs(source) + LEAST_FP16)

    def beyond_rounding(self, distance: Distance) -> str | None:
        count = distance.strays
        return f"It is stored as floats, yet {count:,} of them differ from the source's" if count else None


@dataclass(frozen=True, eq=False)
class FloatWeight(Weight):
    grid: FloatType
    values: NDArray[Any]

    def rows(self, which: Rows) -> Self:
        return replace(self, values=self.values[which])

    def dequantize(self) -> Floats:
        return to_float32(self.values)

    def pack(self) -> NDArray[Any]:
        return self.values


F32 = FloatType("F32", 1, 4, dtype="fp32")
F16 = FloatType("F16", 1, 2, dtype="fp16")
BF16 = FloatType("BF16", 1, 2, dtype="bf16")
FLOAT_TYPES_BY_DTYPE = {FLOAT_TYPES[kind.dtype]: kind for kind in (F32, F16, BF16)}


def in_range(name: str, values: NDArray[Any], most: float = LARGEST_FP16) -> Floats:
    """Returns the values in fp32. Raises InputError if any is not finite, or is too large for fp16."""
    floats = to_float32(contiguous(values))
    if not np.isfinite(largest := np.abs(floats).max()):
        raise not_finite(name)
    if largest > most:
        raise InputError(f"{name} holds {largest:.3g}, too large for GGUF's 16-bit floats. {OUT_OF_RANGE_ADVICE}")
    return floats
