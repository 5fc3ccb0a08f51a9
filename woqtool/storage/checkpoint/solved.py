"""What a method made of a layer, recorded before it is packed into the file, so that an audit can tell if it is
still there. Calibration moves weights on purpose, so the source alone can't."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


class ValueDigest:
    """Of a layer's fp32 values, taken in runs of rows."""

    def __init__(self) -> None:
        self._total = xxhash.xxh3_64()

    def add(self, values: NDArray[np.float32]) -> None:
        self._total.update(np.ascontiguousarray(values + np.float32(0)).data)  # -0 becomes 0

    def __str__(self) -> str:
        return self._total.hexdigest()


def solved_record(runs: Iterable[tuple[NDArray[np.float32], NDArray[np.float32]]]) -> dict[str, Any]:
    """From runs of rows: the layer's values, and the source's."""
    digest, error, size = ValueDigest(), 0.0, 0.0
    for values, source in runs:
        digest.add(values)
        error += float(np.square(values - source).sum(dtype=np.float64))
        size += float(np.square(source).sum(dtype=np.float64))
    return {"error": round(math.sqrt(error / (size or 1)), 4), "values": str(digest)}
