"""Reads any GGUF's header. The gguf package's reader trusts every count, and takes seconds over a vocabulary."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from woqtool.base.errors import DamagedFileError, InputError
from woqtool.quant.gguf.table import TYPES
from woqtool.quant.gguf.types import F32, GgufType
from woqtool.storage.gguf.tables import constants

T = TypeVar("T")

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256_000_000
MAX_KEYS = 10_000
MAX_TENSORS = 100_000
MAX_ITEMS = 4_000_000  # in all arrays together; the largest vocabularies and their merges have a third of that
MAX_DIMENSIONS = 4
MAX_ELEMENTS = 2**48
READ_BYTES = 1 << 21

STRING, ARRAY = 8, 9
LENGTH = struct.Struct("<Q")  # of a string
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
TYPE_NAMES = {kind.value: kind.name for kind in constants.GGMLQuantizationType}
KNOWN_TYPES = {kind.name: GgufType(kind.name, *sizes) for kind, sizes in constants.GGML_QUANT_SIZES.items()}
KNOWN_TYPES |= TYPES | {"F32": F32}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    kind: str  # "type N" if it is newer than the gguf package
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's
    offset: int  # in the file
    nbytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def grid(self) -> GgufType:
        """The tensor's type. If the gguf package doesn't know the type, the whole tensor counts as one block."""
        return KNOWN_TYPES.get(self.kind) or GgufType(self.kind, self.size, self.nbytes)


def damaged(label: str, what: str) -> DamagedFileError:
    return DamagedFileError(f"{label} is damaged: {what}. Copy or download it again.")


class _Cursor:
    def __init__(self, file: IO[bytes], label: str) -> None:
        self._file, self._label = file, label
        self.file_bytes = file.seek(0, 2)
        file.seek(0)
        self._data = bytearray()
        self.position = self._items = 0

    def take(self, count: int) -> bytearray:
        start, self.position = self.position, self.position + count
        if self.position > len(self._data):
            if self.position > self.file_bytes:
                raise damaged(self._label, "it ends within its header")
            self.require_at_most(self.position, MAX_HEADER_BYTES, "bytes of header")
            self._data += self._file.read(max(self.position - len(self._data), READ_BYTES))
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode("utf-8", "replace")

    def strings(self, count: int) -> list[str]:
        """Reads what `string` would, several times as fast. A vocabulary is most of a header."""
        found, data, position, length_at = [], self._data, self.position, LENGTH.unpack_from
        for _ in range(count):
            start = position + LENGTH.size
            if start <= len(data) and (end := start + length_at(data, position)[0]) <= len(data):
                found.append(data[start:end].decode("utf-8", "replace"))
                position = end
            else:
                self.position = position
                found.append(self.string())
                position = self.position
        self.position = position
        return found

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind != ARRAY:
            return self.string() if kind == STRING else self.number(self._code(kind, key))
        kind, count = self.number("I"), self.number("Q")
        self._items += count
        self.require_at_most(self._items, MAX_ITEMS, "items in its arrays")
        if kind == STRING:
            return self.strings(count)
        layout = struct.Struct(f"<{count}{self._code(kind, key)}")
        return list(layout.unpack(self.take(layout.size)))

    def require_at_most(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise damaged(self._label, f"it claims {count:,} {what}, over the limit of {limit:,}")

    def _code(self, kind: int, key: str) -> str:
        if kind not in NUMBERS:
            raise damaged(self._label, f"the key {key[:80]} has no type that llama.cpp reads")
        return NUMBERS[kind]


def typed_key(keys: Mapping[str, Any], name: str, kind: type[T], label: str) -> T | None:
    value = keys.get(name)
    if value is not None and type(value) is not kind:
        raise damaged(label, f"its key {name} has the wrong type")
    return value


def typed_list(keys: Mapping[str, Any], name: str, kinds: tuple[type, ...], label: str) -> list[Any]:
    """Returns an empty list if the key is absent. All items of a GGUF's array have one type."""
    values = typed_key(keys, name, list, label) or []
    if values and type(values[0]) not in kinds:
        raise damaged(label, f"its key {name} has the wrong type")
    return values


def read_header(file: IO[bytes], label: str) -> tuple[dict[str, Any], list[TensorInfo], int]:
    """Returns the keys, the tensors and the file's size. Raises if tensors overlap or reach past the file's end."""
    cursor = _Cursor(file, label)
    start = cursor.take(min(cursor.file_bytes, len(MAGIC)))
    if start == b"vers":
        raise InputError(f"{label} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start != MAGIC:
        raise damaged(label, "it doesn't start as a GGUF does")
    if (version := cursor.number("I")) not in (2, 3):
        what = "big-endian" if version % 65536 == 0 and version else f"of GGUF version {version}"
        raise InputError(f"{label} is {what}, and woq reads little-endian versions 2 and 3. Convert the model again.")
    tensor_count, key_count = cursor.number("Q"), cursor.number("Q")
    cursor.require_at_most(tensor_count, MAX_TENSORS, "tensors")
    cursor.require_at_most(key_count, MAX_KEYS, "keys")
    keys: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.string()) in keys:
            raise damaged(label, f"it has the key {key[:80]} twice")
        keys[key] = cursor.value(key)
    entries = sorted(_tensor_entry(cursor, label) for _ in range(tensor_count))
    alignment = keys.get("general.alignment", constants.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(label, "its alignment is no power of two")
    first = cursor.position + -cursor.position % alignment
    starts = [first + entry[0] for entry in entries]
    tensors = []
    for (_, name, number, shape), offset, end in zip(entries, starts, [*starts[1:], cursor.file_bytes], strict=False):
        kind = TYPE_NAMES.get(number, f"type {number}")
        grid = KNOWN_TYPES.get(kind)
        if grid and shape[-1] % grid.block_size:
            raise damaged(label, f"{name} has rows of {shape[-1]}, which {kind} can't hold")
        nbytes = grid.nbytes(1, math.prod(shape)) if grid else max(end - offset, 1)
        if offset + nbytes > cursor.file_bytes:
            raise damaged(label, f"it is truncated, and ends at byte {cursor.file_bytes:,}, before the end of {name}")
        if offset % alignment or offset + nbytes > end:
            raise damaged(label, f"{name} is out of its place")
        tensors.append(TensorInfo(name, kind, shape, offset, nbytes))
    return keys, tensors, cursor.file_bytes


def _tensor_entry(cursor: _Cursor, label: str) -> tuple[int, str, int, tuple[int, ...]]:
    name, dimensions = cursor.string()[:200], cursor.number("I")
    cursor.require_at_most(dimensions, MAX_DIMENSIONS, f"dimensions in {name}")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)]))
    if not shape or not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise damaged(label, f"{name} has the shape {list(shape)}")
    kind, offset = cursor.number("I"), cursor.number("Q")
    return offset, name, kind, shape
