"""The `weights` stage, for tensors that stay floats. Our methods copy them, and AWQ folds scales into them."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.audit.checkpoint.weights import SAMPLE_ROWS
from woqtool.audit.finding import Finding
from woqtool.quant.distance import energy
from woqtool.quant.floats import to_float32
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import as_bytes

# These two are relative to a tensor's norm.
CAST_TOLERANCE = 0.02  # another quantizer may have narrowed it to bf16
MERGE_TOLERANCE = 1e-5  # the last bits of an adapter's merge may depend on the CPU
BLOCK = re.compile(r".*?\.\d+\.")
UNDONE_WITHIN = 0.25  # A channel's gain may be off by this much, since it is measured on rounded weights.
UNDONE_SHARE = 0.8  # This share of the channels must agree. A method may drop those that no input reaches.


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
    for name, layer in checkpoint.layers.items():
        if not block or not name.startswith(block[0]) or layer.k != len(stored):
            continue
        gains = _column_gains(checkpoint, source, name)
        for offset in (0, 1):  # Gemma's norms multiply by 1 + weight
            ratios = (stored + offset) / (original + offset)
            left = np.abs(ratios * gains - 1)
            # Scales that are all near 1 must do better than leaving the norm alone.
            if (left < UNDONE_WITHIN).mean() >= UNDONE_SHARE and np.median(left) < np.median(np.abs(gains - 1)):
                return True
    return False


def _column_gains(checkpoint: Checkpoint, source: SourceModel, name: str) -> NDArray[Any]:
    rows = slice(0, SAMPLE_ROWS)
    stored = checkpoint.weight(name).rows(rows).dequantize()
    original = source.module_rows(name, rows)
    return (stored * original).sum(0) / np.square(original).sum(0)
