"""The `weights` stage: are a layer's stored values as close to the source as its scheme and method explain?"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.audit import patterns
from woqtool.audit.patterns import Pattern
from woqtool.quant.floats import to_float32
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint.format import IMPORTED, PackedLayer
from woqtool.storage.checkpoint.solved import ValueDigest

Floats = NDArray[np.float32]

SAMPLE_ROWS = 256
SCREENED_ROWS = 32  # trying every pattern on more would take most of an audit's time
# A calibrated method may add this much to a few times rounding's error, as a share of the weight's energy.
# Values unrelated to the source are off by 1 or more. gptq moves SmolLM2's by up to 0.09 at int4, and 0.67 at int2.
CALIBRATION_ALLOWANCE = 0.3
CALIBRATION_FACTOR = 4
LEAST_COSINE = 0.5
MOST_GAIN = 1.6  # of the source within one of our own layers
IMPORTED_GAIN = 1.4  # in a layer's size. Rounding to 2 bits changes that by up to a quarter
# A pattern is named if undoing it leaves less than this share of the squared error.
REPAIRED = 0.7


def energy(values: NDArray[Any]) -> float:
    total = float(np.square(values, dtype=np.float64).sum())
    return math.inf if math.isnan(total) else total


def rounding_bound(source: Floats, scheme: Scheme, sym_range: str) -> tuple[Floats, Floats]:
    """[n, groups] each: the step of plain rounding's grid, and the most that it can move a weight.

    Worked out here from the source, so that it trusts neither the stored scales nor the code that rounded.
    """
    starts = np.arange(0, source.shape[1], scheme.group_size)
    above = np.maximum(np.maximum.reduceat(source, starts, axis=1), 0)
    below = np.maximum(-np.minimum.reduceat(source, starts, axis=1), 0)
    half, largest = 2 ** (scheme.bits - 1), np.maximum(above, below)
    if not scheme.symmetric:
        step = (above + below) / (2 * half - 1)
    else:
        step = largest / (half if sym_range == "full" else half - 1)
    bound = step / 2
    if scheme.symmetric and sym_range == "full":  # the side with one code fewer is clipped
        bound = np.maximum(bound, np.minimum(above, below) - (half - 1) * step)
    # A scale that was rounded down clips the ends of the range.
    precision, smallest = {"bf16": (2**-8, 2**-126), "fp16": (2**-11, 2**-24), "fp32": (2**-21, 2**-126)}[
        scheme.scale_dtype
    ]
    return step, 1.01 * bound + 2 * half * (precision * step + smallest)


def channel_gains(source: Floats, stored: Floats) -> Floats:
    """[n, k] factors, one for each row times one for each column, that bring the source closest to the stored
    values. Methods such as AWQ move these between neighbouring layers."""
    rows, columns = np.ones((len(source), 1), np.float32), np.ones((1, source.shape[1]), np.float32)

    def fit(scaled: Floats, axis: int) -> Floats:
        gain = (scaled * stored).sum(axis, keepdims=True) / ((scaled * scaled).sum(axis, keepdims=True) + 1e-30)
        return np.clip(gain, 1e-3, 1e3)

    for _ in range(3):
        columns = fit(source * rows, 0)
        rows = fit(source * columns, 1)
    return rows * columns


class WeightCheck:
    """Takes a layer in runs of rows, then gives its verdict."""

    def __init__(self, layer: PackedLayer, sym_range: str, solved: Any = None, rescaled: bool = True) -> None:
        """`solved` is the checkpoint's record of it. `rescaled`: if scales were folded into the model's norms."""
        self._solved = solved if solved and isinstance(solved, dict) and layer.method != "rtn" else None
        self._digest = ValueDigest()
        self._rescaled = rescaled
        self._unlike_rounding = self._lost_rows = 0
        self._layer = layer
        self._sym_range = sym_range
        self._plain = layer.method == "rtn"
        self._size = self._stored_size = self._error = self._rounding = 0.0
        self._strays = 0

    def add(self, source: Floats, stored: Floats) -> Floats:
        """Returns the error, without the part that the method meant."""
        error = self._residual(source, stored)
        scheme = self._layer.grid
        step, bound = rounding_bound(source, scheme, self._sym_range)
        if self._plain:
            worst = np.maximum.reduceat(np.abs(error), np.arange(0, source.shape[1], scheme.group_size), axis=1)
            self._strays += int((~(worst <= bound)).sum())
        elif self._solved:
            self._digest.add(stored)
        elif self._layer.method == IMPORTED or scheme.bits > 2:  # no method turns a sizeable row against its source
            sizes, overlaps = (np.einsum("nk,nk->n", source, values) for values in (source, stored))
            self._lost_rows += int(((overlaps <= 0) & (sizes > sizes.mean() / 4)).sum())
        self._size += energy(source)
        self._stored_size += 0 if self._plain else energy(stored)
        self._error += energy(error)
        self._rounding += energy(step) * source.shape[1] / step.shape[1] / 12
        return error

    def compare(self, stored: QuantizedWeight, rounded: QuantizedWeight) -> None:
        """With the same rows, rounded afresh. The bound trusts no code, and this misses no change however small."""
        parts = [(weight.packed, weight.scales.view(np.uint8), weight.zero_points()) for weight in (stored, rounded)]
        if not all(map(np.array_equal, *parts)):
            self._unlike_rounding += int((stored.dequantize() != rounded.dequantize()).sum())

    @property
    def relative_error(self) -> float:
        return math.sqrt(self._error / (self._size or 1))

    def verdict(self, weight: QuantizedWeight, read: Callable[[slice], Floats]) -> tuple[str, Pattern | None] | None:
        """A message and the pattern, or None for a healthy layer. `read` gives rows of the source."""
        layer = self._layer
        if self._plain and not self._strays:
            changed = f"{self._unlike_rounding:,} of its values are not those that rounding the source gives."
            return (changed, None) if self._unlike_rounding else None
        as_solved = self._solved is not None and self._solved.get("values") == str(self._digest)
        is_changed = self._plain or (self._solved is not None and not as_solved)
        is_suspect = is_changed or self._find_pattern(weight, read, SCREENED_ROWS)
        pattern = self._find_pattern(weight, read, SAMPLE_ROWS) if is_suspect else None
        ending = f": {pattern.description}." if pattern else "."
        if self._solved and not as_solved:
            errors = f"{self.relative_error:.4f} of the source's size, and was {self._solved.get('error')}"
            return f"Its values are not those that {layer.method} solved. Their error is {errors}{ending}", pattern
        gain = math.sqrt(self._stored_size / self._size) if self._size else 1
        if layer.method == IMPORTED and not self._rescaled and not 1 / IMPORTED_GAIN < gain < IMPORTED_GAIN:
            return f"Its values are {gain:.2g} times the source's size, and no norm makes up for that{ending}", pattern
        if self._lost_rows:
            return f"{self._lost_rows:,} of its rows have nothing of the source's left in them{ending}", pattern
        if not self._plain and pattern is None and self._could_be_calibrated():
            return None
        expected = math.sqrt(self._rounding / (self._size or 1))
        message = (
            f"The stored values are {self.relative_error:.1%} from the source, and int{layer.grid.bits} "
            f"{layer.grid.name} rounding explains about {expected:.1%}"
        )
        if self._plain:
            message += f"; {self._strays:,} of {layer.n * layer.grid.groups(layer.k):,} groups are out of its reach"
        return message + ending, pattern

    def _could_be_calibrated(self) -> bool:
        allowed = CALIBRATION_FACTOR * self._rounding + CALIBRATION_ALLOWANCE * self._size
        if self._error <= min(allowed, 0.9 * self._size):
            return True
        if self._layer.method == IMPORTED:
            return False
        # At 2 bits and on little text, making up for earlier layers can move one by its whole size. But the source is
        # still in it, at about its own size.
        overlap = (self._size + self._stored_size - self._error) / 2
        is_related = overlap > LEAST_COSINE * math.sqrt(self._size * self._stored_size)
        return is_related and self._size / MOST_GAIN < overlap < self._size * MOST_GAIN

    def _residual(self, source: Floats, stored: Floats) -> Floats:
        if self._layer.method != IMPORTED:  # our own methods rescale no channel
            return stored - source
        # What the source doesn't explain of the stored values, at the source's size. Dividing by the gains instead
        # would blow up the channels that a method has shrunk because no input reaches them.
        size = energy(stored)
        unexplained = stored - source * channel_gains(source, stored)
        return unexplained * np.float32(math.sqrt(energy(source) / size)) if size else -source

    def _find_pattern(self, weight: QuantizedWeight, read: Callable[[slice], Floats], count: int) -> Pattern | None:
        rows = slice(0, count)
        sample, source = weight.rows(rows), read(rows)
        stored = sample.dequantize()

        def misfit(values: Floats, target: Floats = source) -> float:
            if self._layer.method != IMPORTED:
                return energy(values - target) / (energy(target) or 1)
            return energy(values - target * channel_gains(target, values)) / (energy(values) or 1e-30)

        fits = [(misfit(values), pattern) for pattern, values in patterns.readings(sample)]
        if energy(source) / 16 < energy(stored) < energy(source) * 16:
            # Misread scales would be far off. And that reading lets one group dwarf the rest, which any gains then fit.
            fits = [fit for fit in fits if fit[1] != patterns.SCALES_MISREAD]
        if weight.n == weight.k:
            fits.append((misfit(stored, np.ascontiguousarray(read(slice(None)).T[rows])), patterns.TRANSPOSED))
        best, pattern = min(fits, key=lambda fit: math.inf if math.isnan(fit[0]) else fit[0])
        if best < REPAIRED * misfit(stored) and best < 0.8:
            return pattern
        # Where a method has moved weights by many steps, one more barely shows in the error. It shows in its mean.
        steps = (stored - source * channel_gains(source, stored)) / sample.per_input(sample.scales)
        drift = abs(float(steps.mean()))
        standard_errors = 10 * math.sqrt(count / SAMPLE_ROWS)  # a screening asks for less
        biased = 0.6 < drift < 1.4 and drift > standard_errors * float(steps.std()) / math.sqrt(steps.size)
        return patterns.ZEROS_OFF_BY_ONE if biased else None


def sampled_error(weight: QuantizedWeight, source_rows: NDArray[Any], method: str) -> float:
    """A layer's distance from its source, relative to its size, over the first rows only."""
    source = to_float32(source_rows)
    check = WeightCheck(PackedLayer("", len(source), weight.k, weight.grid, method, "linear"), "full")
    check.add(source, weight.rows(slice(0, len(source))).dequantize())
    return check.relative_error
