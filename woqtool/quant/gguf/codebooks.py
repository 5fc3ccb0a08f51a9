"""The codebooks of the IQ2 and IQ3 types: vectors of magnitudes, which the gguf package has."""

import functools

import numpy as np
from numpy.typing import NDArray


@functools.cache
def codebook_of(name: str) -> NDArray[np.uint8]:
    """Returns the type's entries, as [entries, 4 or 8]."""
    from gguf import quants  # It is slow to import.

    codec = getattr(quants, name)
    codec.init_grid()
    return np.ascontiguousarray(codec.grid[0, 0], np.uint8)


def entries_of(name: str, levels: NDArray[np.int8]) -> NDArray[np.uint16]:
    """Returns the number of the entry that has the magnitudes of each vector in the rows of `levels`."""
    codebook = codebook_of(name)
    as_one = f"u{codebook.shape[1]}"
    known = codebook.view(as_one).ravel()
    order = known.argsort().astype(np.uint16)
    return order[np.searchsorted(known, np.abs(levels).view(as_one), sorter=order)]
