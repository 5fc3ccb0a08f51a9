"""The record of what a method made of a layer, taken before that is packed into the file.

With it an audit can tell whether the layer is unchanged. The source alone can't, since calibration moves weights.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def digested_bytes(values: NDArray[np.float32]) -> memoryview:
    """Returns the bytes of some rows, as the record's xxh3_64 hash of a layer's values takes them."""
    return np.ascontiguousarray(values + np.float32(0)).data  # -0 becomes 0


def solved_record(runs: Iterable[tuple[NDArray[np.float32], NDArray[np.float32]]]) -> dict[str, Any]:
    """Each run has some rows of the layer's values, and the same rows of the source."""
    digest, error, size = xxhash.xxh3_64(), 0.0, 0.0
    for values, source in runs:
        digest.update(digested_bytes(values))
        error += float(np.square(values - source).sum(dtype=np.float64))
        size += float(np.square(source).sum(dtype=np.float64))
    return {"error": round(math.sqrt(error / (size or 1)), 4), "values": digest.hexdigest()}
