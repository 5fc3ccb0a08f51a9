"""Encodes a GGUF's header, whose length is fixed before the tensors' types and checksums are known."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import gguf
import numpy as np

from woqtool.quant.gguf.table import TYPES
from woqtool.quant.gguf.types import F32, GgufType
from woqtool.storage.checkpoint.format import METADATA_KEY
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.names import Place

RECORD_ROOM = 256  # for the facts that a calibrated run adds to its settings

Record = Mapping[str, Any]


def aligned(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


class HeaderWriter:
    def __init__(self, model: Description, places: Sequence[Place], source: Record, settings: Record) -> None:
        """The key `woq` is padded to hold this `source` and these `settings`, and any type for each tensor."""
        self.model = model
        self.rope_tensors = model.described.rope_tensors
        self._shapes = {place.theirs: place.shape for place in places}
        self._shapes |= {name: factors.shape for name, factors in self.rope_tensors.items()}
        longest = dict.fromkeys(self._shapes, (max(TYPES, key=len), "0" * 16))
        self.record_bytes = len(_record(source, settings, longest)) + RECORD_ROOM

    @cached_property
    def nbytes(self) -> int:
        return len(self.encode("F16", dict.fromkeys(self._shapes, F32), {}, {}, {}))

    def encode(
        self, label: str, types: Mapping[str, GgufType], checksums: Mapping[str, str], source: Record, settings: Record
    ) -> bytes:
        """`label` is llama.cpp's name for the file's type, such as Q4_K_M."""
        writer = self.model.writer(f"MOSTLY_{label}", self._shapes["token_embd.weight"][0])
        tensors = {name: (types[name].name, checksum) for name, checksum in checksums.items()}
        record = _record(source, settings, tensors)
        assert len(record) <= self.record_bytes
        writer.add_string(METADATA_KEY, record.ljust(self.record_bytes))
        for name, (*rows, k) in self._shapes.items():
            shape, kind = (*rows, types[name].nbytes(1, k)), gguf.GGMLQuantizationType[types[name].name]
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        header = io.BytesIO()
        writer.fout, writer.state = [header], gguf.WriterState.EMPTY
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return header.getvalue().ljust(aligned(header.tell()), b"\0")


def _record(source: Record, settings: Record, tensors: Mapping[str, tuple[str, str]]) -> str:
    record = {"source": source, "settings": settings, "tensors": tensors}
    return json.dumps(record, sort_keys=True, separators=(",", ":"))
