"""A matrix in the kernels' layout, from a GGUF tensor's bytes or from panels that were saved.

A matrix is saved as its `form` and its `panels`. They hold for any CPU, but only for one LAYOUT_VERSION.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.quant.gguf.codebooks import codebook_of

Panels = _native.PackedMatrix | _native.DenseMatrix

LAYOUT_VERSION = _native.LAYOUT_VERSION
FLOAT_DTYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
GGUF_TYPES = frozenset((*FLOAT_DTYPES, *_native.CODEBOOK_SIZES))


def pack_gguf(kind: str, rows: NDArray[np.uint8], team: _native.ThreadTeam) -> Panels:
    """Repacks a tensor of [n, bytes of a row], and keeps its values. Raises ValueError for a bad type or shape."""
    rows = np.ascontiguousarray(rows)
    if kind in FLOAT_DTYPES:
        return _native.DenseMatrix(rows, FLOAT_DTYPES[kind], team)
    codebook = codebook_of(kind).ravel() if _native.CODEBOOK_SIZES.get(kind) else np.empty(0, np.uint8)
    return _native.pack_blocks(kind, rows, codebook, team)


def map_panels(form: Sequence[int], panels: NDArray[np.uint8]) -> Panels:
    """Returns a matrix that reads saved panels where they are. They are fastest at a multiple of 64 bytes. Raises
    ValueError if the form is damaged, or the panels are not of its size."""
    try:
        return _native.map_panels(form, panels)
    except TypeError:
        raise ValueError("a saved matrix must be a list of 64-bit integers and an array of bytes") from None
