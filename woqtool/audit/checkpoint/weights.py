"""The `weights` stage of a checkpoint: is each tensor as close to the source as its scheme and method explain?"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from woqtool.audit import patterns
from woqtool.audit.auditor import Piece, TensorCheck
from woqtool.audit.finding import Finding
from woqtool.audit.patterns import REPAIRED, Pattern
from woqtool.quant.distance import Distance, energy
from woqtool.quant.floats import to_float32
from woqtool.quant.grid import Floats, Rows
from woqtool.quant.weight import QuantizedWeight
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.format import IMPORTED, PackedLayer, digested_bytes
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import as_bytes, matrix_runs

Verdict = tuple[str, Pattern | None]  # a message, and the fault's pattern if it has a known one

SAMPLE_ROWS = 256
PROFILE_ROWS = 64
SCREENED_ROWS = 32  # trying every pattern on more would take most of an audit's time
# A calibrated layer's squared error may be CALIBRATION_FACTOR times rounding's, plus this share of the weight's energy.
# Values unrelated to the source are off by 1 or more. gptq moves SmolLM2's by up to 0.09 at int4, and 0.67 at int2.
CALIBRATION_ALLOWANCE = 0.3
CALIBRATION_FACTOR = 4
IMPORTED_GAIN = 1.4  # An imported layer's norm may change by this factor. Rounding to 2 bits changes it by up to 1.25.
# woq's methods copy the tensors that stay floats, and AWQ folds scales into them. Tolerances are relative errors.
CAST_TOLERANCE = 0.02  # another quantizer may have narrowed it to bf16
MERGE_TOLERANCE = 1e-5  # the last bits of an adapter's merge may depend on the CPU
BLOCK = re.compile(r".*?\.\d+\.")
UNDONE_WITHIN = 0.25  # A channel's gain may be off by this much, since it is measured on rounded weights.
UNDONE_SHARE = 0.8  # This share of the channels must agree. A method may drop those that no input reaches.


def channel_gains(source: Floats, stored: Floats) -> Floats:
    """Returns the [n, k] factors, each a row's times a column's, that bring the source closest to the stored values.

    Methods such as AWQ move such factors between neighbouring layers.
    """
    rows, columns = np.ones((len(source), 1), np.float32), np.ones((1, source.shape[1]), np.float32)

    def fit(scaled: Floats, axis: int) -> Floats:
        gain = (scaled * stored).sum(axis, keepdims=True) / ((scaled * scaled).sum(axis, keepdims=True) + 1e-30)
        return np.clip(gain, 1e-3, 1e3)

    for _ in range(3):
        columns = fit(source * rows, 0)
        rows = fit(source * columns, 1)
    return rows * columns


class LayerCheck(TensorCheck):
    """Compares a layer with the source. Columns are in their stored order, which may differ from that of the inputs."""

    def __init__(
        self,
        layer: PackedLayer,
        load: Callable[[], QuantizedWeight],
        read: Callable[[Rows], Floats],
        solved: Any = None,
    ) -> None:
        """`load` gives the stored weight, and `read` rows of the source. `solved` is the file's record of the layer."""
        self.layer, self._load, self._read = layer, load, read
        self.name, self.size, self.modules = layer.name, layer.n * layer.k, [layer.name]
        self.distance = Distance(layer.grid)
        self._solved = solved if solved and isinstance(solved, dict) and layer.method != "rtn" else None
        self._digest = xxhash.xxh3_64()
        self._unlike_rounding = 0

    @property
    def weight(self) -> QuantizedWeight:
        return replace(self._load(), order=None)

    def stored_columns(self, values: Floats) -> Floats:
        order = self._load().order
        return values if order is None else np.ascontiguousarray(values[:, order])

    def pieces(self) -> Iterator[Piece]:
        return map(self._piece, matrix_runs(self.layer.n, self.layer.k))

    def sample(self) -> Piece:
        return self._piece(slice(0, PROFILE_ROWS))

    def add(self, piece: Piece) -> Floats:
        self.distance.add(piece.source, piece.stored, error := self._residual(piece.source, piece.stored))
        if self._solved:
            self._digest.update(digested_bytes(piece.stored))
        order = self._load().order
        return error if order is None else error[:, order.argsort()]

    def compare(self, rows: Rows, rounded: QuantizedWeight) -> None:
        """Compares some rows with the source rounded afresh. This check trusts woq's rounding, but misses no change."""
        stored = self.weight.rows(rows)
        if not all(map(np.array_equal, stored.arrays().values(), rounded.arrays().values())):
            self._unlike_rounding += int((stored.dequantize() != rounded.dequantize()).sum())

    def verdict(self, rescaled: bool = True) -> Verdict | None:
        """Returns None for a healthy layer. `rescaled` says that a method has folded scales into the model's norms."""
        return self._rounded_verdict() if self.layer.method == "rtn" else self._calibrated_verdict(rescaled)

    def _rounded_verdict(self) -> Verdict | None:
        layer, strays = self.layer, self.distance.strays
        if message := layer.grid.beyond_rounding(self.distance):
            message += f"; {strays:,} of {layer.n * layer.grid.groups(layer.k):,} groups are out of its reach"
            return _with_pattern(message, self._find_pattern(SAMPLE_ROWS))
        changed = f"{self._unlike_rounding:,} of its values are not those that rounding the source gives."
        return (changed, None) if self._unlike_rounding else None

    def _calibrated_verdict(self, rescaled: bool) -> Verdict | None:
        layer, distance, is_imported = self.layer, self.distance, self.layer.method == IMPORTED
        if self._solved and self._solved.get("values") != self._digest.hexdigest():
            errors = f"{distance.relative:.4f} of the source's size, and was {self._solved.get('error')}"
            message = f"Its values are not those that {layer.method} solved. Their error is {errors}"
            return _with_pattern(message, self._find_pattern(SAMPLE_ROWS))
        pattern = self._find_pattern(SCREENED_ROWS) and self._find_pattern(SAMPLE_ROWS)
        growth = math.sqrt(distance.stored / distance.source) if distance.source else 1
        if is_imported and not rescaled and not 1 / IMPORTED_GAIN < growth < IMPORTED_GAIN:
            message = f"Its values are {growth:.2g} times the source's size, and no norm makes up for that"
        elif distance.lost_rows and not self._solved and (is_imported or layer.grid.bits > 2):
            message = f"{distance.lost_rows:,} of its rows have nothing of the source's left in them"
        elif pattern or not self._could_be_calibrated():
            message = layer.grid.describe_error(distance)
        else:
            return None
        return _with_pattern(message, pattern)

    def _could_be_calibrated(self) -> bool:
        distance = self.distance
        allowed = CALIBRATION_FACTOR * distance.explained + CALIBRATION_ALLOWANCE * distance.source
        if distance.error <= min(allowed, 0.9 * distance.source):
            return True
        return self.layer.method != IMPORTED and distance.source > 0 and distance.keeps_source

    def _piece(self, rows: slice) -> Piece:
        return Piece(self.name, rows, self.stored_columns(self._read(rows)), self.weight.rows(rows).dequantize())

    def _residual(self, source: Floats, stored: Floats) -> Floats:
        """Returns the error without the part that the method intended."""
        if self.layer.method != IMPORTED:  # our own methods rescale no channel
            return stored - source
        # This is the unexplained part of the stored values, scaled to the source's size. Dividing by the gains instead
        # would blow up the channels that a method has shrunk because no input reaches them.
        size = energy(stored)
        unexplained = stored - source * channel_gains(source, stored)
        return unexplained * np.float32(math.sqrt(energy(source) / size)) if size else -source

    def _find_pattern(self, count: int) -> Pattern | None:
        """Returns the known fault that best explains the first `count` rows, if any does."""
        _, rows, source, stored = self._piece(slice(0, count))
        sample = self.weight.rows(rows)

        def misfit(values: Floats, target: Floats = source) -> float:
            if self.layer.method != IMPORTED:
                return energy(values - target) / (energy(target) or 1)
            return energy(values - target * channel_gains(target, values)) / (energy(values) or 1e-30)

        fits = [(misfit(values), pattern) for pattern, values in patterns.readings(sample)]
        if energy(source) / 16 < energy(stored) < energy(source) * 16:
            # Misread scales would be far off. And that reading lets one group dwarf the rest, which any gains then fit.
            fits = [fit for fit in fits if fit[1] != patterns.SCALES_MISREAD]
        if self.layer.n == self.layer.k:
            transposed = np.ascontiguousarray(self.stored_columns(self._read(slice(None))).T[rows])
            fits.append((misfit(stored, transposed), patterns.TRANSPOSED))
        best, pattern = min(fits, key=lambda fit: math.inf if math.isnan(fit[0]) else fit[0])
        if best < REPAIRED * misfit(stored) and best < 0.8:
            return pattern
        # If a method moved weights by many steps, one more barely shows in the squared error. It shows in the mean.
        steps = (stored - source * channel_gains(source, stored)) / sample.per_input(sample.scales)
        drift = abs(float(steps.mean()))
        standard_errors = 10 * math.sqrt(count / SAMPLE_ROWS)  # A smaller sample has a lower threshold.
        biased = 0.6 < drift < 1.4 and drift > standard_errors * float(steps.std()) / math.sqrt(steps.size)
        return patterns.ZEROS_OFF_BY_ONE if biased else None


def _with_pattern(message: str, pattern: Pattern | None) -> Verdict:
    return (f"{message}: {pattern.description}." if pattern else f"{message}."), pattern


def float_findings(checkpoint: Checkpoint, source: SourceModel) -> tuple[list[Finding], bool]:
    """Returns the findings, and whether a method rescaled channels, which excuses changed biases and float linears."""
    changed = [name for name in checkpoint.floats if name in source.specs and _differs(checkpoint, source, name)]
    norms = [name for name in changed if name.endswith(".weight") and len(source.specs[name].shape) == 1]
    undone = [name for name in norms if checkpoint.is_foreign and _is_undone(checkpoint, source, name)]
    if undone:
        changed = [name for name in changed if (name in norms and name not in undone) or not BLOCK.match(name)]
    findings = [
        Finding(name.removesuffix(".weight"), "weights", f"{name} is stored as floats, yet differs from the source's.")
        for name in changed
    ]
    return findings, bool(undone)


def _differs(checkpoint: Checkpoint, source: SourceModel, name: str) -> bool:
    stored, original = checkpoint.read(name), source.read(name)
    if stored.dtype == original.dtype and np.array_equal(as_bytes(stored), as_bytes(original)):
        return False
    if not (checkpoint.is_foreign or source.location.has_adapter) or stored.shape != original.shape:
        return True
    tolerance = CAST_TOLERANCE if checkpoint.is_foreign else MERGE_TOLERANCE
    return not energy(to_float32(stored) - to_float32(original)) <= tolerance**2 * energy(to_float32(original))


def _is_undone(checkpoint: Checkpoint, source: SourceModel, norm: str) -> bool:
    """Whether the columns of a linear in the same block are scaled so as to undo the change to a norm."""
    stored, original = to_float32(checkpoint.read(norm)), to_float32(source.read(norm))
    block = BLOCK.match(norm)
    rows = slice(0, SAMPLE_ROWS)
    for name, layer in checkpoint.layers.items():
        if not block or not name.startswith(block[0]) or layer.k != len(stored):
            continue
        sample, unscaled = checkpoint.weight(name).rows(rows).dequantize(), source.module_rows(name, rows)
        gains = (sample * unscaled).sum(0) / np.square(unscaled).sum(0)  # one for each column
        for offset in (0, 1):  # Gemma's norms multiply by 1 + weight
            ratios = (stored + offset) / (original + offset)
            left = np.abs(ratios * gains - 1)
            # Scales that are all near 1 must do better than leaving the norm alone.
            if (left < UNDONE_WITHIN).mean() >= UNDONE_SHARE and np.median(left) < np.median(np.abs(gains - 1)):
                return True
    return False
