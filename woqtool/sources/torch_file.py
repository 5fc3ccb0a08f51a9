"""Finds the tensors inside a pytorch_model.bin, in both of torch.save's formats, without loading them.

torch.load can't map the older format and keeps mapped pages resident in the newer, so it would not stream.
The pickle can reach only the stand-ins below: nothing in the file is ever imported or run.
"""

import collections
import pickle
import struct
import zipfile
from typing import IO, Any, NamedTuple

from woqtool.base.errors import DamagedFileError, InputError, first_line
from woqtool.storage.safetensors import DTYPES, Extent, TensorSpec, is_count, read_start, require_within

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}


class _Storage(NamedTuple):
    key: str
    dtype: str
    nbytes: int


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], label: str) -> None:
        super().__init__(file)
        self.label = label
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in STORAGE_TYPES:
                return STORAGE_TYPES[name]
        raise InputError(
            f"{self.label} holds more than tensors: it asks for {module}.{name}, and woq runs no code from a "
            "model. If you trust it, load it yourself and save it as safetensors."
        )

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, _, count, *_ = pid
        return self.storages.setdefault(key, _Storage(key, dtype, int(count) * DTYPES[dtype].itemsize))


def read_torch_file(file: IO[bytes], label: str) -> dict[str, Extent]:
    start, file_bytes = read_start(file, label)
    try:
        state, starts = _read_zip(file, label) if start.startswith(b"PK") else _read_legacy(file, label)
        if others := [name for name, view in state.items() if not (isinstance(view, _View) and isinstance(name, str))]:
            raise InputError(f"{label} is not a plain state dict: {others[0]!r} is no tensor. Use save_pretrained.")
        extents = {name: _extent(view, starts[view.storage.key]) for name, view in state.items()}
    except (InputError, OSError):
        raise
    except Exception as error:  # A corrupt pickle can raise anything.
        raise DamagedFileError(
            f"{label} is truncated, or not a PyTorch file ({first_line(error)}). Copy or download it again."
        ) from error
    require_within(extents, file_bytes, label)
    return extents


def _read_zip(file: IO[bytes], label: str) -> tuple[Any, dict[str, int]]:
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise InputError(f"{label} was compressed after torch saved it. Save it again, as safetensors.")
    if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
        raise InputError(f"{label} is big-endian. Save it again, as safetensors.")
    with archive.open(entries["data.pkl"]) as stream:
        unpickler = _Unpickler(stream, label)
        state = unpickler.load()
    starts = {}
    for key in unpickler.storages:
        local_header = entries[f"data/{key}"].header_offset
        file.seek(local_header + 26)
        starts[key] = local_header + 30 + sum(struct.unpack("<HH", file.read(4)))  # the name and extra field
    return state, starts


def _read_legacy(file: IO[bytes], label: str) -> tuple[Any, dict[str, int]]:
    """Returns the state dict and each storage's offset. The file holds five pickles (magic, version, system, state,
    storage order), and then each storage after an 8-byte count."""
    if _Unpickler(file, label).load() != LEGACY_MAGIC:
        raise ValueError("wrong magic number")
    _Unpickler(file, label).load()
    _Unpickler(file, label).load()
    unpickler = _Unpickler(file, label)
    state = unpickler.load()
    order = _Unpickler(file, label).load()
    starts, position = {}, file.tell()
    for key in order:
        starts[key] = position + 8
        position += 8 + unpickler.storages[key].nbytes
    return state, starts


def _extent(view: _View, storage_start: int) -> Extent:
    if len(view.shape) != len(view.strides) or not all(map(is_count, (view.offset, *view.shape, *view.strides))):
        raise ValueError("a tensor's shape is not valid")
    spec = TensorSpec(DTYPES[view.storage.dtype], tuple(view.shape))
    row_major, expected = True, 1
    for length, stride in reversed(list(zip(view.shape, view.strides, strict=True))):
        row_major &= length == 1 or stride == expected
        expected *= length
    skipped = view.offset * spec.dtype.itemsize
    extent = Extent(spec, storage_start + skipped, None if row_major else tuple(view.strides))
    if max(skipped + extent.nbytes, spec.nbytes // 1024) > view.storage.nbytes:
        raise ValueError("a tensor is larger than its storage")
    return extent
