"""The record of what a method made of a layer, taken before that is packed into the file.

With it an audit can tell whether the layer is unchanged. The source alone can't, since calibration moves weights.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


class ValueDigest:
    """A hash of a layer's fp32 values, which it takes in runs of rows."""

    def __init__(self) -> None:
        self._total = xxhash.xxh3_64()

    def add(self, values: NDArray[np.float32]) -> None:
        self._total.update(np.ascontiguousarray(values + np.float32(0)).data)  # -0 becomes 0

    def __str__(self) -> str:
        return self._total.hexdigest()


def solved_record(runs: Iterable[tuple[NDArray[np.float32], NDArray[np.float32]]]) -> dict[str, Any]:
    """Each run has some rows of the layer's values, and the same rows of the source."""
    digest, error, size = ValueDigest(), 0.0, 0.0
    for values, source in runs:
        digest.add(values)
        error += float(np.square(values - source).sum(dtype=np.float64))
        size += float(np.square(source).sum(dtype=np.float64))
    return {"error": round(math.sqrt(error / (size or 1)), 4), "values": str(digest)}
