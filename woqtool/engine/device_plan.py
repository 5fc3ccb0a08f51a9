"""What a model will take on a SYCL device, to the byte, before anything is read or uploaded."""

from collections.abc import Mapping
from dataclasses import dataclass

from woqtool.checkpoint.container import TensorSpec
from woqtool.checkpoint.format import Layer
from woqtool.engine.blueprint import HEAD, Blueprint
from woqtool.engine.device_matrix import dense_bytes, packed_bytes
from woqtool.engine.runtime import Runtime
from woqtool.quant.floats import FLOAT_NAMES, FLOAT_TYPES

CHUNK_ROWS = 256  # of kernels/decoder/decoder.h
HEAD_ROWS = 64  # of kernels/sycl/bind_decoder.cpp


@dataclass(frozen=True)
class MemoryPlan:
    weights: int
    workspace: int
    position_bytes: int  # of the KV cache, over all layers

    def total(self, context: int) -> int:
        return self.weights + self.workspace + context * self.position_bytes


def plan_memory(
    blueprint: Blueprint, layers: Mapping[str, Layer], floats: Mapping[str, TensorSpec], runtime: Runtime
) -> MemoryPlan:
    family, width, depth = blueprint.family, blueprint.width, len(blueprint.windows)

    def shape(name: str) -> tuple[int, ...]:
        return (layers[name].n, layers[name].k) if name in layers else floats[f"{name}.weight"].shape

    def weight_bytes(name: str) -> int:
        bias = 4 * floats[f"{name}.bias"].size if f"{name}.bias" in floats else 0
        if name in layers:
            return bias + packed_bytes(layers[name].n, layers[name].k, layers[name].scheme)
        dtype, (n, k) = floats[f"{name}.weight"].dtype, shape(name)
        return bias + dense_bytes(n, k, dtype.itemsize if dtype in FLOAT_NAMES else 4)

    vocabulary, outer = shape(blueprint.outer(family.embedding))
    ends = [family.embedding, family.positions, *((family.projections or ()) if outer != width else ())]
    names = [*blueprint.linears(), *(blueprint.outer(name) for name in ends if name), *[HEAD] * (not blueprint.tied)]
    norms = sum(floats[f"{name}.weight"].size if blueprint.norm_weights else width for name in blueprint.norms())

    queries, features = blueprint.heads * blueprint.head_size, blueprint.kv_heads * blueprint.head_size
    branch, rope = max(queries, blueprint.mlp_width), len(blueprint.rope_frequencies)
    activations = width + max(width, outer) + max(queries + 2 * features, 2 * blueprint.mlp_width) + branch
    rounded = 0 if runtime.compute == "fp32" else max(width, branch, outer)
    indices = 3  # tokens, positions and cache slots
    workspace = CHUNK_ROWS * (activations + rounded + 2 * rope + indices) + rope + HEAD_ROWS * (outer + vocabulary + 2)
    return MemoryPlan(
        sum(map(weight_bytes, names)) + 8 * norms,
        4 * workspace,
        2 * depth * features * FLOAT_TYPES[runtime.kv_cache].itemsize,
    )
