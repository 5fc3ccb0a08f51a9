"""The float types that scales and weights come in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# NumPy has no bfloat16, and ml_dtypes takes over a second to import, so a structured dtype holds the bits.
BF16 = np.dtype([("bf16", "<u2")])
FLOAT_TYPES: dict[str, np.dtype[Any]] = {"bf16": BF16, "fp32": np.dtype(np.float32), "fp16": np.dtype(np.float16)}
FLOAT_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


def to_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype == BF16:
        return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)


def from_float32(array: NDArray[np.float32], name: str) -> NDArray[Any]:
    """Rounds finite values to the nearest of the named type, with ties to even."""
    array = np.ascontiguousarray(array)
    if name != "bf16":
        return array.astype(FLOAT_TYPES[name])
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(BF16)


def contiguous(array: NDArray[Any]) -> NDArray[Any]:
    """Returns the array in C order. It is copied as integers, which NumPy does much faster than structured dtypes."""
    return np.ascontiguousarray(array.view(f"u{array.itemsize}")).view(array.dtype)
