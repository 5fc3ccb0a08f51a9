"""Writes a GGUF a few megabytes at a time."""

import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, BinaryIO

import gguf
import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.base.progress import progress
from woqtool.quant.block_types import MXFP4, TYPES
from woqtool.quant.floats import contiguous
from woqtool.storage.checkpoint.format import METADATA_KEY
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.safetensors import as_bytes

ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT
# llama.cpp's name for a file that is mostly of one type, where that isn't the type's own.
FILE_TYPES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
RECORD_ROOM = 256  # for the facts that a run adds to its settings


@dataclass(frozen=True)
class GgufTensor:
    name: str
    kind: str
    shape: tuple[int, ...]
    runs: Callable[[], Iterable[NDArray[Any]]]  # its bytes, in order

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, gguf.GGMLQuantizationType[self.kind]))

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.byte_shape))


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class GgufWriter:
    def __init__(
        self, model: Description, tensors: Sequence[GgufTensor], record: Mapping[str, Any], asked: str = "auto"
    ) -> None:
        """`record` goes in the key `woq`, with each tensor's type and checksum. It is padded, so that the header's
        length depends on none of those. `asked` is the type or the mix that the file is labelled as."""
        self._label = _commonest_type(tensors) if asked == "auto" else asked
        self._model, self._tensors, self._record = model, list(tensors), record
        for name, factors in model.described.rope_tensors.items():
            self._tensors.append(GgufTensor(name, "F32", factors.shape, partial(list, [factors])))

    @cached_property
    def header_bytes(self) -> int:
        return len(self._header({}, {}))

    @property
    def file_bytes(self) -> int:
        return self.header_bytes + sum(aligned(tensor.nbytes) for tensor in self._tensors)

    def write(self, file: BinaryIO, description: str, facts: Callable[[], Mapping[str, Any]] = dict) -> None:
        """`facts` gives the record's final values, once the tensors are written."""
        file.seek(self.header_bytes)
        sums = {}
        with progress(description, sum(tensor.nbytes for tensor in self._tensors)) as advance:
            for tensor in self._tensors:
                checksum = xxhash.xxh3_64()
                for rows in tensor.runs():
                    file.write(data := as_bytes(contiguous(rows)))
                    checksum.update(data)
                    advance(len(data))
                file.write(bytes(-tensor.nbytes % ALIGNMENT))
                sums[tensor.name] = [tensor.kind, checksum.hexdigest()]
        header = self._header(facts(), sums)
        assert (len(header), file.tell()) == (self.header_bytes, self.file_bytes)
        file.seek(0)
        file.write(header)

    def _header(self, facts: Mapping[str, Any], sums: Mapping[str, list[str]]) -> bytes:
        writer = self._model.writer(f"MOSTLY_{FILE_TYPES.get(self._label, self._label)}", self._tensors[0].shape[0])
        longest = {tensor.name: [max(TYPES, key=len), "0" * 16] for tensor in self._tensors}
        room = len(_compact({**self._record, "tensors": longest})) + RECORD_ROOM
        writer.add_string(METADATA_KEY, _compact({**self._record, **facts, "tensors": sums}).ljust(room))
        for tensor in self._tensors:
            kind = gguf.GGMLQuantizationType[tensor.kind]
            writer.add_tensor_info(tensor.name, tensor.byte_shape, np.dtype(np.uint8), tensor.nbytes, kind)
        header = io.BytesIO()
        writer.fout, writer.state = [header], gguf.WriterState.EMPTY
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return header.getvalue().ljust(aligned(header.tell()), b"\0")


def file_type_name(number: object) -> str | None:
    """Returns llama.cpp's name for a value of general.file_type, such as Q4_K_M, or None if it has none."""
    names = (kind.name for kind in gguf.LlamaFileType if kind.value == number)
    return next((name.removeprefix("MOSTLY_").removeprefix("ALL_") for name in names), None)


def _commonest_type(tensors: Sequence[GgufTensor]) -> str:
    """Returns the type that holds most of the blocks' quantized weights."""
    weights = Counter[str]()
    for tensor in tensors:
        if tensor.name.startswith("blk.") and tensor.kind in (*TYPES, MXFP4.name) and tensor.kind != "F16":
            weights[tensor.kind] += math.prod(tensor.shape)
    return max(weights, key=weights.__getitem__, default="F16")


def _compact(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
