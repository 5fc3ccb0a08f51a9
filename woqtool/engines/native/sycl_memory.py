"""Computes the exact memory that a model will take on a SYCL device, before anything is read or uploaded."""

from collections.abc import Mapping
from dataclasses import dataclass

from woqtool.families.specs import AttentionSpec, DecoderConfig, LinearSpec, MlpSpec, NormSpec
from woqtool.quant.floats import FLOAT_NAMES, FLOAT_TYPES
from woqtool.runtime.device_matrix import LANES, dense_bytes, packed_bytes
from woqtool.runtime.options import Runtime
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.safetensors import TensorSpec

CHUNK_ROWS = 256  # must equal kChunkRows in kernels/decoder/model.h
SPARE_FLOATS = 512  # must equal what scratch_floats() adds, in kernels/sycl/linear.h
HEAD_ROWS = 64  # must equal kHeadRows in kernels/sycl/bind_decoder.cpp


@dataclass(frozen=True)
class MemoryPlan:
    weights: int  # in bytes
    workspace: int  # in bytes
    position_bytes: int  # the KV cache's bytes for one position, over all layers

    def total(self, context: int) -> int:
        return self.weights + self.workspace + context * self.position_bytes


def plan_memory(
    config: DecoderConfig, layers: Mapping[str, PackedLayer], floats: Mapping[str, TensorSpec], runtime: Runtime
) -> MemoryPlan:
    def weight_bytes(spec: LinearSpec) -> int:
        bias = 4 * spec.n if spec.has_bias else 0
        if spec.name in layers:
            return bias + packed_bytes(spec.n, spec.k, layers[spec.name].grid)
        dtype = floats[f"{spec.name}.weight"].dtype
        return bias + dense_bytes(spec.n, spec.k, dtype.itemsize if dtype in FLOAT_NAMES else 4)

    width, vocabulary, outer = config.width, config.embedding.n, config.embedding.k
    mixer, mlps = next(config.parts(AttentionSpec)), list(config.parts(MlpSpec))
    wide = max(sum(spec.n for spec in first) for first in (mixer.inputs, *(mlp.up for mlp in mlps)))
    branch = max(mixer.out.k, *(mlp.down.k for mlp in mlps))
    features = mixer.kv_heads * mixer.head_size
    rope = sum(len(table.frequencies) for table in config.ropes)
    activations = 2 * width + max(width, outer) + wide + branch
    scratch = CHUNK_ROWS * -(-max(width, branch, outer) // LANES) * LANES + SPARE_FLOATS
    indices = 3  # tokens, positions and cache slots
    workspace = (
        CHUNK_ROWS * (activations + 2 * rope + indices) + scratch + 2 * rope + HEAD_ROWS * (outer + vocabulary + 2)
    )
    return MemoryPlan(
        sum(map(weight_bytes, config.parts(LinearSpec))) + 8 * sum(norm.width for norm in config.parts(NormSpec)),
        4 * workspace,
        2 * len(config.layers) * features * FLOAT_TYPES[runtime.kv_cache].itemsize,
    )
