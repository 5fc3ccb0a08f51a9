"""The names and shapes of the format, which docs/format.md describes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.packing import pack, packed_words
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.safetensors import DTYPE_NAMES, TensorSpec

FORMAT_VERSION = 2  # only files with a permuted layer have it: all others are version 1
METADATA_KEY = "woq"
HEADER_CHECKSUM = "header_checksum"
FILES = "woq.files."
RESOLVED = "woq.resolved."
RESOLVED_TOKENIZER = RESOLVED + "tokenizer.json"
PACKED, SCALE, ZERO_POINT, SHAPE = ".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_shape"
INPUT_ORDER = ".weight_input_order"
EXPERTS = ".experts."  # in the name of each of a block's experts
IMPORTED = "imported"  # the method of a layer that another program quantized
ROUTERS = ("gate", "router", "shared_expert_gate")  # beside a block's `experts`. They stay as floats


@dataclass(frozen=True)
class PackedLayer:
    """A quantized module."""

    name: str
    n: int
    k: int
    grid: Scheme
    method: str
    role: str  # "linear" in the decoder's blocks; "head" or "embedding" at its ends
    permuted: bool = False  # its columns are stored in another order than its inputs'

    def tensors(self) -> dict[str, TensorSpec]:
        bits, groups, words = self.grid.bits, self.grid.groups(self.k), np.dtype(np.int32)
        specs = {
            self.name + PACKED: TensorSpec(words, (self.n, packed_words(self.k, bits))),
            self.name + SCALE: TensorSpec(FLOAT_TYPES[self.grid.scale_dtype], (self.n, groups)),
            self.name + SHAPE: TensorSpec(np.dtype(np.int64), (2,)),
        }
        if not self.grid.symmetric:
            specs[self.name + ZERO_POINT] = TensorSpec(words, (packed_words(self.n, bits), groups))
        if self.permuted:
            specs[self.name + INPUT_ORDER] = TensorSpec(words, (self.k,))
        return specs

    @property
    def nbytes(self) -> int:
        """Codes, scales and zero points."""
        return sum(spec.nbytes for name, spec in self.tensors().items() if not name.endswith((SHAPE, INPUT_ORDER)))

    def metadata(self) -> dict[str, Any]:
        scheme = self.grid
        return {
            "bits": scheme.bits,
            "group_size": scheme.group_size,
            "scheme": scheme.name,
            "method": self.method,
        } | ({"permuted": True} if self.permuted else {})


def source_name(source: Mapping[str, Any]) -> str:
    """From a file's record of its float model."""
    named = source.get("adapter") or source
    return str(named.get("hub_id") or named.get("folder") or named.get("imported"))


def header_checksum(tensors: Mapping[str, TensorSpec], metadata: Mapping[str, Any]) -> str:
    """Of every tensor's name, type and shape, and of the metadata's other keys."""
    described = {name: [DTYPE_NAMES[spec.dtype], spec.shape] for name, spec in tensors.items()}
    others = {key: value for key, value in metadata.items() if key != HEADER_CHECKSUM}
    return xxhash.xxh3_64_hexdigest(json.dumps([described, others], sort_keys=True, separators=(",", ":")).encode())


def stored_arrays(weight: QuantizedWeight) -> dict[str, NDArray[Any]]:
    """By suffix. Those of consecutive runs of rows can be concatenated, if runs are multiples of 32."""
    arrays = {PACKED: weight.packed, SCALE: weight.scales}
    if weight.zeros is not None:
        arrays[ZERO_POINT] = pack(weight.zeros.T, weight.grid.bits).T
    if weight.order is not None:
        arrays[INPUT_ORDER] = weight.order
    return arrays
