"""Refuses a layer whose weights are too small or too large for scales in fp16, before any long work is done.

fp16 has few values near zero, so a small scale is rounded coarsely, and a smaller one is lost. A layer's first rows
show whether that may happen. Only then is the whole layer rounded, to see how much it loses.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.quant.floats import contiguous, to_float32
from woqtool.quant.rounding import round_to_nearest
from woqtool.runtime.options import Runtime
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.checkpoint.plan import CheckpointPlan
from woqtool.storage.safetensors import TensorSpec, row_runs

if TYPE_CHECKING:
    from woqtool.pipeline.write import AnyPlan

SCREENED_ROWS = 32
FINE_SCALE = 32 * 2.0**-24  # fp16 rounds a scale of this size by at most 2%.
MOST_GROWTH = 1.5  # This is how many times the error of exact scales a checkpoint's layer may have.


def require_no_underflow(source: SourceModel, plan: "AnyPlan", runtime: Runtime) -> None:
    if not isinstance(plan, CheckpointPlan):
        from woqtool.pipeline.gguf_range import require_no_gguf_underflow  # The gguf package is slow to import.

        require_no_gguf_underflow(source, plan, runtime)
        return
    for layer in (layer for layer in plan.layers if layer.grid.scale_dtype == "fp16"):
        first_rows = source.matrix(source.structure.sites[layer.name], slice(0, SCREENED_ROWS))
        if not may_underflow(first_rows, 2**layer.grid.bits):
            continue
        exact = replace(layer, grid=replace(layer.grid, scale_dtype="fp32"))
        found, least = (_error(source, form, plan.settings["sym_range"], runtime) for form in (layer, exact))
        if found > MOST_GROWTH * least:
            raise InputError(
                f"{layer.name} needs scales too small for fp16. Use --scale-dtype bf16, or --skip the layer."
            )


def may_underflow(rows: NDArray[Any], steps: int) -> bool:
    """`steps` is how many of its stored scales a typical weight's range spans."""
    return bool(np.sqrt(np.square(to_float32(contiguous(rows)), dtype=np.float64).mean()) < steps * FINE_SCALE)


def _error(source: SourceModel, layer: PackedLayer, sym_range: str, runtime: Runtime) -> float:
    """Returns the norm of plain rounding's error."""
    weights, total, team = source.matrix(source.structure.sites[layer.name]), 0.0, runtime.team()
    for rows in row_runs(TensorSpec(weights.dtype, weights.shape)):
        rounded = round_to_nearest(layer.name, weights[rows], layer.grid, sym_range, runtime.isa, team)
        total += np.square(rounded.dequantize() - to_float32(contiguous(weights[rows])), dtype=np.float64).sum()
    return math.sqrt(total)
