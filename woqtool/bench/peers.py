"""Other libraries' matrix products with the same weight, each as a function of the activations."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.quant.floats import to_float32
from woqtool.quant.packing import pack
from woqtool.quant.weight import QuantizedWeight

HAS_ONNX_RUNTIME = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


@dataclass(frozen=True)
class Contender:
    """A product to be timed. It holds several copies of the weight, so that a run through them all misses the cache."""

    copies: int
    run: Callable[[Any], Any]  # multiplies by every copy, and returns the last product
    dtype: torch.dtype | None = None  # the activations' type, unless they are a NumPy array; converting is not timed


def contenders(weight: QuantizedWeight, total_bytes: int, threads: int) -> dict[str, Contender]:
    """Returns the other libraries' products that support this weight, each with about `total_bytes` of copies."""
    bits, group = weight.grid.bits, weight.grid.group_size
    has_usual_groups = group in (32, 64, 128, 256) and weight.k % group == 0
    found = {}
    if HAS_ONNX_RUNTIME and has_usual_groups and bits != 3:
        found["onnxruntime"] = _onnx_runtime(weight, total_bytes, threads)
    if has_usual_groups and bits == 4 and weight.n % 16 == 0:
        found["torch_int4"] = _torch_int4(weight, total_bytes)
    found["torch_bf16"] = _torch_dense(weight, torch.bfloat16, total_bytes)
    found["torch_fp32"] = _torch_dense(weight, torch.float32, total_bytes)
    return found


def _torch_dense(weight: QuantizedWeight, dtype: torch.dtype, total_bytes: int) -> Contender:
    dense = torch.from_numpy(weight.dequantize()).to(dtype)
    copies = [dense.clone() for _ in range(max(1, total_bytes // dense.nbytes))]
    return Contender(len(copies), lambda x: [torch.nn.functional.linear(x, w) for w in copies][-1], dtype)


def _torch_int4(weight: QuantizedWeight, total_bytes: int) -> Contender:
    group = weight.grid.group_size
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.from_numpy(weight.codes()).int(), 1)
    scales = to_float32(weight.scales)
    offsets = (8 - weight.zero_points().astype(np.float32)) * scales  # torch computes (code - 8) * scale + offset.
    grids = torch.from_numpy(np.stack([scales.T, offsets.T], axis=-1)).bfloat16().contiguous()
    copies = [(packed.clone(), grids.clone()) for _ in range(max(1, total_bytes // packed.nbytes))]
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return Contender(len(copies), lambda x: [multiply(x, w, group, g) for w, g in copies][-1], torch.bfloat16)


def _onnx_runtime(weight: QuantizedWeight, total_bytes: int, threads: int) -> Contender:
    """Returns MatMulNBits on its int8 path. The copies are nodes of one graph, as a model's layers would be."""
    import onnx
    import onnxruntime

    scheme = weight.grid
    groups = scheme.groups(weight.k)
    arrays: dict[str, NDArray[Any]] = {
        "codes": weight.packed.view(np.uint8).reshape(weight.n, groups, -1),
        "scales": to_float32(weight.scales).ravel(),
    }
    if weight.zeros is not None:
        arrays["zeros"] = pack(weight.zeros, scheme.bits).view(np.uint8)[:, : -(-groups * scheme.bits // 8)].ravel()
    count = max(1, min(total_bytes, 1 << 30) // weight.packed.nbytes)  # A graph may not exceed 2 GB.
    shape = {"K": weight.k, "N": weight.n, "bits": scheme.bits, "block_size": scheme.group_size, "accuracy_level": 4}
    helper, floats = onnx.helper, onnx.TensorProto.FLOAT
    # ONNX Runtime stores equal weights once, and would read them from the cache. So all but the last copy are rolled.
    copies = [
        onnx.numpy_helper.from_array(np.roll(array, count - 1 - i), f"{name}{i}")
        for i in range(count)
        for name, array in arrays.items()
    ]
    product = partial(helper.make_node, "MatMulNBits", domain="com.microsoft", **shape)
    nodes = [product(["x", *(f"{name}{i}" for name in arrays)], [f"y{i}"]) for i in range(count)]
    inputs = [helper.make_tensor_value_info("x", floats, ["m", weight.k])]
    outputs = [helper.make_tensor_value_info(f"y{i}", floats, ["m", weight.n]) for i in range(count)]
    graph = helper.make_graph(nodes, "products", inputs, outputs, copies)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The optimizer would merge the copies, and idle threads would spin while the next contender runs.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return Contender(count, lambda x: session.run(None, {"x": x})[-1])
