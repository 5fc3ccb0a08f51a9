"""Checksummed files of saved work. They need no fsync, since a file that a crash truncates is detected and redone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray

CHECKSUM_BYTES = 8


def write(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.writelines([xxhash.xxh3_64_digest(data), data])
    partial.replace(path)


def read(path: Path) -> bytes | None:
    """Returns the file's data, or None if the file is absent or damaged."""
    try:
        with path.open("rb") as file:
            checksum, data = file.read(CHECKSUM_BYTES), file.read()
    except FileNotFoundError:
        return None
    return data if checksum == xxhash.xxh3_64_digest(data) else None


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    write(path, safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))


def read_arrays(path: Path) -> dict[str, NDArray[Any]] | None:
    data = read(path)
    return None if data is None else safetensors.numpy.load(data)
