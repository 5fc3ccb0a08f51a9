"""Refuses weights that the file's scales can't represent, before any long work is done."""

from collections.abc import Iterator
from functools import partial

from woqtool.base.progress import progress
from woqtool.quant.distance import Distance, energy
from woqtool.quant.grid import LARGEST_FP16, Floats, Grid
from woqtool.runtime.options import Runtime
from woqtool.sources.source import SourceModel
from woqtool.storage.plan import Matrix, Plan

SCREENED_ROWS = 32
FINE_SCALE = 32 * 2.0**-24  # fp16 rounds a scale of this size by at most 2%.


def require_no_overflow(source: SourceModel, plan: Plan, runtime: Runtime) -> None:
    """Plain rounding finds such weights as it writes. A method would only clip them, hours later."""
    matrices = list(plan.matrices())
    with progress(f"Checking {source.label}", len(matrices)) as advance:
        for matrix in matrices:
            for values in _runs(source, matrix):
                if not max(values.max(), -values.min()) <= LARGEST_FP16:  # Rounding raises the error, if there is one.
                    matrix.grid.round(matrix.name, values, runtime.isa, runtime.team())
            advance(1)


def require_no_underflow(source: SourceModel, plan: Plan, runtime: Runtime) -> None:
    """fp16 has few values near zero, so a small scale is rounded coarsely, and a smaller one is lost.

    A matrix's first rows show whether that may happen. Only then is all of it rounded, to see how much it loses.
    """
    for matrix in (matrix for matrix in plan.matrices() if matrix.grid.fp16_steps):
        first_rows = source.module_rows(matrix.pieces[0][0], slice(0, SCREENED_ROWS))
        if (energy(first_rows) / first_rows.size) ** 0.5 < matrix.grid.fp16_steps * FINE_SCALE:
            matrix.grid.require_no_underflow(matrix.name, partial(_rounded_distance, source, matrix, runtime))


def _rounded_distance(source: SourceModel, matrix: Matrix, runtime: Runtime, grid: Grid) -> Distance:
    distance, team = Distance(grid), runtime.team()
    for values in _runs(source, matrix):
        distance.add(values, grid.round(matrix.name, values, runtime.isa, team).dequantize())
    return distance


def _runs(source: SourceModel, matrix: Matrix) -> Iterator[Floats]:
    return (source.module_rows(name, rows) for name, rows in matrix.pieces)
