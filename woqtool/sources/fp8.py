"""Sources that are published in FP8: each weight is its 8-bit float times the scale of its block.

A block may be the tensor, a row, a run of a row, or a square. That covers the layouts of transformers' `fp8` and
`fbgemm_fp8`, compressed-tensors, ModelOpt and Quark, which differ only in the scale's name and shape.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.advice import quantized_refusal
from woqtool.base.errors import InputError
from woqtool.quant.floats import to_float32
from woqtool.quant.grid import Floats
from woqtool.sources.stored import Fp32Tensor, LazyTensor, Tensors
from woqtool.storage.safetensors import DTYPES

TORCH_TYPES = {
    DTYPES["F8_E4M3"]: "float8_e4m3fn",
    DTYPES["F8_E5M2"]: "float8_e5m2",
    DTYPES["F8_E4M3FNUZ"]: "float8_e4m3fnuz",
    DTYPES["F8_E5M2FNUZ"]: "float8_e5m2fnuz",
}
SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Despite its name, DeepSeek's `_scale_inv` is a multiplier too.
# The scales of activations and of the KV cache, which a float model has no use for.
RUNTIME_SCALES = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "activation_scale",
    "act_scale",
    "output_scale",
    "prob_output_scale",
    "kv_scale",
    "q_scale",
    "k_scale",
    "v_scale",
)
USUAL_BLOCK = 128
Shape = tuple[int, ...]


def has_fp8(stored: Tensors) -> bool:
    return any(tensor.spec.dtype in TORCH_TYPES for tensor in stored.values())


def decode_fp8(stored: Tensors, declared: Mapping[str, Any], label: str) -> Tensors:
    """Returns the tensors that the float model would have. `declared` is the config's quantization_config."""
    if declared.get("transform_config"):
        raise InputError(f"{label} is rotated (transform_config), which woq can't undo. Give the float model.")
    tensors = {key: tensor for key, tensor in stored.items() if not key.endswith(RUNTIME_SCALES)}
    modules = set()
    for key, codes in stored.items():
        if codes.spec.dtype not in TORCH_TYPES:
            continue
        if key.endswith(("scale", "_qdata", "._data")):  # NVFP4's scales, or torchao's and quanto's own tensor types
            raise quantized_refusal(label, {})
        names = [*(key + suffix for suffix in SCALE_SUFFIXES), key.removesuffix("weight") + "scale"]
        scales = next((tensors.pop(name) for name in names if name in tensors), None)
        if scales is None and declared:
            raise InputError(f"{key} of {label} is FP8, and its scale is missing. Fetch the model again.")
        grid, block = _blocks(codes.spec.shape, scales.spec.shape if scales else (), declared)
        if len(block) != len(codes.spec.shape):
            raise InputError(f"The scales of {key} in {label} fit no blocks of it. Give the float model.")
        tensors[key] = Fp32Tensor(codes.spec.shape, partial(_read, codes, scales, grid, block), codes.streams)
        modules.add(key.removesuffix(".weight"))
    for key in list(tensors):  # Any other tensor of an FP8 module would change the module's values.
        module, _, leaf = key.rpartition(".")
        if module not in modules or leaf in ("weight", "bias"):
            continue
        if leaf != "weight_zero_point" or tensors.pop(key).read().view(np.uint8).any():
            raise InputError(f"{label} has {key}, which woq can't apply to an FP8 weight. Give the float model.")
    return tensors


def _read(codes: LazyTensor, scales: LazyTensor | None, grid: Shape, block: Shape, rows: slice | None = None) -> Floats:
    """Decodes rows of a weight. Each axis has `grid` blocks of the size `block`, and its last may be shorter."""
    import torch

    raw = codes.read(rows)
    values = torch.from_numpy(raw.view(np.uint8)).view(getattr(torch, TORCH_TYPES[raw.dtype])).float().numpy()
    if scales is None:
        return values
    factors = _as_factors(scales.read()).reshape(grid)
    for axis, (length, size) in enumerate(zip(codes.spec.shape, block, strict=True)):
        places = np.arange(length)[rows or ...] if axis == 0 else np.arange(length)
        if grid[axis] > 1:
            factors = factors.take(places // size, axis)
    return np.multiply(values, factors, out=values)


def _as_factors(scales: NDArray[Any]) -> Floats:
    """Returns the scales as fp32 multipliers. A scale of one byte is an exponent, biased by 127."""
    if scales.dtype in (np.uint8, DTYPES["F8_E8M0"]):
        return np.ldexp(np.float32(1), scales.view(np.uint8).astype(np.int32) - 127)
    return to_float32(scales)


def _blocks(shape: Shape, scales: Shape, declared: Mapping[str, Any]) -> tuple[Shape, Shape]:
    """Returns the count and the size of blocks along each axis. The sizes omit an axis that no block fits."""
    if len(scales) == 2 * len(shape) and set(scales[1::2]) == {1}:  # ModelOpt adds an axis of 1 after each.
        scales = scales[::2]
    grid = (*scales, *[1] * (len(shape) - len(scales)))
    if len(grid) > len(shape):
        return grid, ()
    stated = _declared_block(declared)
    sizes = [*[1] * (len(shape) - len(stated)), *stated][-len(shape) :]
    block = []
    for length, count, size in zip(shape, grid, sizes, strict=True):
        if -(-length // size) == count:
            block.append(size)
        elif count and length % count == 0:
            block.append(length // count)
    return grid, tuple(block)


def _declared_block(declared: Mapping[str, Any]) -> list[int]:
    """Returns the block shape that the config states. The scales' shape can't give it if the last block is short."""
    candidates = [declared.get("weight_block_size")]
    groups = declared.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": [_, _] as sides}}:
                candidates.append(sides)
    for candidate in candidates:
        match candidate:
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                return [rows, columns]
    return [USUAL_BLOCK, USUAL_BLOCK]
