"""Reads some rows of a float model's matrix."""

from functools import partial

from woqtool.quant.floats import contiguous, to_float32
from woqtool.quant.grid import Floats, Rows
from woqtool.sources.source import SourceModel


def module_rows(source: SourceModel, module: str, rows: Rows) -> Floats:
    """Returns rows of a module's weight as [n, k] in fp32, also for a module that woq never quantizes."""
    site = source.structure.sites.get(module)
    read = partial(source.matrix, site) if site else partial(source.read, f"{module}.weight")
    return to_float32(contiguous(read(rows) if isinstance(rows, slice) else read()[rows]))
