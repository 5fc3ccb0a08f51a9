"""Refuses weights that the file's scales can't represent, before any long work is done."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from woqtool.base.progress import progress
from woqtool.quant.distance import Distance, energy
from woqtool.quant.floats import to_float32
from woqtool.quant.grid import LARGEST_FP16, Grid, not_finite
from woqtool.runtime.options import Runtime
from woqtool.sources.source import SourceModel
from woqtool.storage.plan import Matrix, Plan

SCREENED_ROWS = 32
FINE_SCALE = 32 * 2.0**-24  # fp16 rounds a scale of this size by at most 2%.


def require_sound_source(source: SourceModel, plans: Sequence[Plan], runtime: Runtime) -> None:
    """Raises for weights that are non-finite or too large for plain rounding. A method would clip them, hours later."""
    largest = 0.0
    planned = {name.removesuffix(".weight") for plan in plans for name in (*plan.layers, *plan.floats)}
    extra = [name for name in source.ignored if name.removesuffix(".weight") in planned]  # such as the MTP block's
    source.download()
    with progress(f"Checking {source.label}", source.nbytes) as advance:
        for name in dict.fromkeys([*source.structure.parameters, *extra]):  # A tied weight is listed twice.
            for chunk in source.chunks(name):
                if not np.isfinite(size := np.abs(to_float32(chunk)).max(initial=0)):
                    raise not_finite(name)
                largest = max(largest, size)
                advance(chunk.nbytes)
    if largest > LARGEST_FP16:  # Plain rounding raises for a weight that its grid can't hold.
        for matrix in (matrix for plan in plans for matrix in plan.matrices()):
            for module, rows in matrix.pieces:
                matrix.grid.round(matrix.name, source.module_rows(module, rows), runtime.isa, runtime.team())


def require_no_underflow(source: SourceModel, plan: Plan, runtime: Runtime) -> None:
    """Raises if a matrix's scales are so small that fp16 rounds them coarsely, or to zero.

    A matrix's first rows show whether that may happen. Only then is all of it rounded, to see how much it loses.
    """
    for matrix in (matrix for matrix in plan.matrices() if matrix.grid.fp16_steps):
        first_rows = source.module_rows(matrix.pieces[0][0], slice(0, SCREENED_ROWS))
        if (energy(first_rows) / first_rows.size) ** 0.5 < matrix.grid.fp16_steps * FINE_SCALE:
            matrix.grid.require_no_underflow(matrix.name, partial(_rounded_distance, source, matrix, runtime))


def _rounded_distance(source: SourceModel, matrix: Matrix, runtime: Runtime, grid: Grid) -> Distance:
    distance, team = Distance(grid), runtime.team()
    for module, rows in matrix.pieces:
        values = source.module_rows(module, rows)
        distance.add(values, grid.round(matrix.name, values, runtime.isa, team).dequantize())
    return distance
