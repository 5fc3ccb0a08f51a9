"""The safetensors container: its header, and reads of whole tensors or of some rows.

The safetensors library maps a file whole, can't stream a write or read a remote header, and doesn't say which
tensor a truncated file has lost.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from woqtool.base.advice import gguf_refusal
from woqtool.base.errors import DamagedFileError, InputError
from woqtool.quant.floats import BF16, contiguous

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
MAX_DIMENSIONS = 16
CHUNK_ELEMENTS = 1 << 22

FP8_NAMES = ("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0")

DTYPES: dict[str, np.dtype[Any]] = {
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{name: np.dtype([(name, "u1")]) for name in FP8_NAMES},  # NumPy has none of them
    "BF16": BF16,
    "BOOL": np.dtype(np.bool_),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]} {list(self.shape)}"


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies in a file. `strides`, in elements, are given only if it isn't row-major."""

    spec: TensorSpec
    offset: int
    strides: tuple[int, ...] | None = None

    @property
    def nbytes(self) -> int:
        if self.strides is None or self.spec.size == 0:
            return self.spec.nbytes
        last = sum((length - 1) * stride for length, stride in zip(self.spec.shape, self.strides, strict=True))
        return (last + 1) * self.spec.dtype.itemsize

    def read(self, file: IO[bytes], rows: slice | None = None) -> NDArray[Any]:
        """Returns a copy in memory of the whole tensor, or of consecutive rows."""
        dtype, shape, offset = self.spec.dtype, self.spec.shape, self.offset
        if self.strides is not None:
            flat = _read_bytes(file, offset, self.nbytes).view(dtype)
            whole = np.lib.stride_tricks.as_strided(flat, shape, [s * dtype.itemsize for s in self.strides])
            return np.array(whole[rows or ...], order="C")
        if rows is not None:
            start, stop, _ = rows.indices(shape[0])
            offset += start * math.prod(shape[1:]) * dtype.itemsize
            shape = (stop - start, *shape[1:])
        return _read_bytes(file, offset, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def _read_bytes(file: IO[bytes], offset: int, count: int) -> NDArray[np.uint8]:
    """Returns zeros past the end of a file that has shrunk, which the caller's check for changes then reports."""
    data = np.empty(count, np.uint8)
    file.seek(offset)
    data[file.readinto(data.data) :] = 0  # type: ignore[attr-defined]
    return data


def row_runs(spec: TensorSpec) -> list[slice]:
    """Cuts a tensor into runs of a few million elements. Each run but the last has a multiple of 32 rows."""
    rows = spec.shape[0]
    run = max(1, CHUNK_ELEMENTS * rows // max(1, spec.size) // 32) * 32
    return [slice(start, min(start + run, rows)) for start in range(0, rows, run)]


def matrix_runs(n: int, k: int) -> list[slice]:
    return row_runs(TensorSpec(np.dtype(np.float32), (n, k)))


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def require_within(extents: Mapping[str, Extent], file_bytes: int, label: str) -> None:
    for name, extent in sorted(extents.items(), key=lambda item: item[1].offset):
        if extent.offset + extent.nbytes > file_bytes:
            raise DamagedFileError(
                f"{label} is truncated: it ends at byte {file_bytes:,}, before the end of {name}. "
                "Copy or download it again."
            )


def read_start(file: IO[bytes], label: str) -> tuple[bytes, int]:
    """Returns a weight file's first bytes and its size. Refuses the files that are often mistaken for one."""
    size = file.seek(0, 2)
    file.seek(0)
    start = file.read(9)
    file.seek(0)
    if start.startswith(b"version h"):
        raise InputError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start.startswith(b"GGUF"):
        raise gguf_refusal(label)
    return start, size


def read_header(file: IO[bytes], label: str) -> tuple[dict[str, Extent], dict[str, Any]]:
    """Returns the tensors and the metadata, having checked that every tensor lies inside the file."""
    start, file_bytes = read_start(file, label)
    length = int.from_bytes(start[:8], "little")
    if start[8:] != b"{":
        raise InputError(f"{label} is not a safetensors file. Check the path, or fetch the file again.")
    if length > MAX_HEADER_BYTES:
        raise DamagedFileError(f"{label} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}.")
    if 8 + length > file_bytes:
        raise DamagedFileError(f"{label} is truncated inside its header. Copy or download it again.")
    file.seek(8)
    try:
        header = json.loads(file.read(length))
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{label} has a corrupt header. Copy or download it again.") from error
    metadata = header.pop("__metadata__", None)
    extents = {name: _parse_entry(name, entry, 8 + length, label) for name, entry in header.items()}
    require_within(extents, file_bytes, label)
    end = 8 + length
    for name, extent in sorted(extents.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if extent.offset != end:
            raise DamagedFileError(f"{label} has a corrupt header: {name} overlaps a tensor or leaves a gap.")
        end += extent.nbytes
    if end != file_bytes:
        raise DamagedFileError(f"{label} has {file_bytes - end:,} bytes after its last tensor. Fetch it again.")
    return extents, metadata if isinstance(metadata, dict) else {}


def _parse_entry(name: str, entry: object, data_start: int, label: str) -> Extent:
    match entry:
        case {"dtype": str(dtype)} if dtype not in DTYPES:
            raise InputError(f"{name} in {label} has the type {dtype}, which woq can't read. Use a float model.")
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if (
            all(map(is_count, (*shape, begin, end))) and len(shape) <= MAX_DIMENSIONS
        ):
            spec = TensorSpec(DTYPES[dtype], tuple(shape))
            if spec.nbytes == end - begin and max(shape, default=0) < 2**40:
                return Extent(spec, data_start + begin)
            raise DamagedFileError(
                f"{label} has a corrupt header: {name} claims to be {spec} in {end - begin:,} bytes. Fetch it again."
            )
    raise DamagedFileError(f"{label} has a corrupt header entry for {name}. Copy or download it again.")


def lay_out(specs: Mapping[str, TensorSpec]) -> dict[str, int]:
    """Returns offsets from the start of the data. The widest types come first, so that every tensor is aligned."""
    offsets, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
        offsets[name] = end
        end += specs[name].nbytes
    return offsets


def encode_header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata}
    for name, offset in lay_out(specs).items():
        spec = specs[name]
        span = [offset, offset + spec.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class TensorWriter:
    """Writes tensors in any order. The rows of each tensor must be appended in order."""

    def __init__(self, file: BinaryIO, specs: Mapping[str, TensorSpec], data_start: int) -> None:
        self._file = file
        self._positions = {name: data_start + offset for name, offset in lay_out(specs).items()}
        self._ends = {name: self._positions[name] + spec.nbytes for name, spec in specs.items()}

    def append(self, name: str, data: memoryview) -> None:
        self._file.seek(self._positions[name])
        self._positions[name] += self._file.write(data)

    def finish(self, header: bytes) -> None:
        if self._positions != self._ends:
            raise AssertionError("what was written does not match the header")
        self._file.seek(0)
        self._file.write(header)


def as_bytes(array: NDArray[Any]) -> memoryview:
    return contiguous(array).reshape(-1).view(np.uint8).data
