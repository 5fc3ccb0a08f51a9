"""The tensor names and shapes of woq's checkpoint format, which docs/format.md describes."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.layer import Layer
from woqtool.quant.packing import pack, packed_words
from woqtool.quant.scheme import Scheme
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.safetensors import DTYPE_NAMES, TensorSpec

FORMAT_VERSION = 2  # the latest version. A file without a permuted layer is still written as version 1
METADATA_KEY = "woq"
HEADER_CHECKSUM = "header_checksum"
FILES = "woq.files."
RESOLVED = "woq.resolved."
RESOLVED_TOKENIZER = RESOLVED + "tokenizer.json"
PACKED, SCALE, ZERO_POINT, SHAPE = ".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_shape"
INPUT_ORDER = ".weight_input_order"
EXPERTS = ".experts."  # Every expert's name contains this.
IMPORTED = "imported"  # the method of a layer that another program quantized
ROUTERS = ("gate", "router", "shared_expert_gate")  # the modules beside a block's experts, which stay as floats
# Runtimes fuse the sibling linears whose names match the same pattern here. They also fuse all the experts of a block.
FUSED = (
    re.compile(r"([qkv](_proj|_lin)?|w[qkv]|query|key|value|q_a_proj|kv_a_proj_with_mqa)"),
    re.compile(r"((gate|up)(_proj)?|w[13]|wi_[01]|fc_[12])"),
)


@dataclass(frozen=True)
class PackedLayer(Layer):
    grid: Scheme
    permuted: bool = False  # whether the columns are stored in a different order from the inputs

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

    def with_scheme(self, **changes: Any) -> "PackedLayer":
        return replace(self, grid=replace(self.grid, **changes))

    def describe(self) -> dict[str, Any]:
        return super().describe() | ({"permuted": True} if self.permuted else {})

    def header_entry(self) -> dict[str, Any]:
        """The header leaves out the scales' type, which their tensor has."""
        return {key: value for key, value in self.describe().items() if key != "scale_dtype"}


def fused_family(name: str) -> tuple[str, str]:
    """Returns a value that is equal for the modules that a runtime may fuse into one product."""
    owner, _, leaf = name.rpartition(".")
    block, experts, _ = name.partition(EXPERTS)
    return (block, experts) if experts else (owner, next((x.pattern for x in FUSED if x.fullmatch(leaf)), leaf))


def source_name(source: Mapping[str, Any]) -> str:
    """Returns the float model's name, from a file's record of it."""
    named = source.get("adapter") or source
    return str(named.get("hub_id") or named.get("folder") or named.get("imported"))


def header_checksum(tensors: Mapping[str, TensorSpec], metadata: Mapping[str, Any]) -> str:
    """Returns a hash of every tensor's name, type and shape, and of the metadata's other keys."""
    described = {name: [DTYPE_NAMES[spec.dtype], spec.shape] for name, spec in tensors.items()}
    others = {key: value for key, value in metadata.items() if key != HEADER_CHECKSUM}
    return xxhash.xxh3_64_hexdigest(json.dumps([described, others], sort_keys=True, separators=(",", ":")).encode())


def stored_arrays(weight: QuantizedWeight) -> dict[str, NDArray[Any]]:
    """Returns a weight's tensors by suffix. Tensors of chunks with a multiple of 32 rows can be concatenated."""
    arrays = {PACKED: weight.packed, SCALE: weight.scales}
    if weight.zeros is not None:
        arrays[ZERO_POINT] = pack(weight.zeros.T, weight.grid.bits).T
    if weight.order is not None:
        arrays[INPUT_ORDER] = weight.order
    return arrays


def digested_bytes(values: NDArray[np.float32]) -> memoryview:
    """Returns the bytes that `solved_record` hashes for these rows."""
    return np.ascontiguousarray(values + np.float32(0)).data  # -0 becomes 0


def solved_record(runs: Iterable[tuple[NDArray[np.float32], NDArray[np.float32]]]) -> dict[str, Any]:
    """Returns the record of a solved layer, from runs of its rows and the source's. An audit needs the record to see
    that the layer is unchanged, since calibration moves weights away from the source on purpose."""
    digest, error, size = xxhash.xxh3_64(), 0.0, 0.0
    for values, source in runs:
        digest.update(digested_bytes(values))
        error += float(np.square(values - source).sum(dtype=np.float64))
        size += float(np.square(source).sum(dtype=np.float64))
    return {"error": round(math.sqrt(error / (size or 1)), 4), "values": digest.hexdigest()}
