"""Sources that bitsandbytes has quantized, as QLoRA's base models are: NF4, FP4 and LLM.int8."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, first_line
from woqtool.base.text import parse_json
from woqtool.quant.floats import to_float32
from woqtool.quant.grid import Floats
from woqtool.sources.stored import Fp32Tensor, LazyTensor, Tensors

STATE = ".quant_state.bitsandbytes__"  # The type, such as nf4, ends the name. The tensor holds JSON.
FOUR_BIT_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def decode_bitsandbytes(stored: Tensors, label: str) -> Tensors:
    tensors = dict(stored)
    try:
        for key in stored:
            module, _, leaf = key.rpartition(".")
            if STATE in key:
                weight = key.partition(STATE)[0]
                state = parse_json(tensors.pop(key).read().tobytes(), f"{key} of {label}")
                names = [name for name in FOUR_BIT_PARTS if f"{weight}.{name}" in stored]
                parts = {name: tensors.pop(f"{weight}.{name}") for name in names}
                read = partial(_read_four_bit, stored[weight], parts, state)
                tensors[weight] = Fp32Tensor(tuple(state["shape"]), read, streams=False)
            elif leaf == "SCB":
                layout = tensors.pop(f"{module}.weight_format", None)
                if layout is not None and layout.read().any():
                    raise InputError(f"{label} is in a GPU's own int8 layout. Give the float model.")
                codes = stored[f"{module}.weight"]
                tensors[f"{module}.weight"] = Fp32Tensor(codes.spec.shape, partial(_read_int8, codes, tensors.pop(key)))
    except (KeyError, TypeError) as error:
        raise InputError(f"{label} lacks {first_line(error)} of its bitsandbytes state. Fetch it again.") from error
    return tensors


def _read_four_bit(packed: LazyTensor, parts: Tensors, state: dict[str, Any], rows: slice | None = None) -> Floats:
    """Decodes NF4 or FP4. Each code picks one of 16 values, which is scaled by its block's largest magnitude. With
    nested quantization those magnitudes are themselves 8-bit codes of the same kind, plus an offset."""
    magnitudes = parts["absmax"].read()
    if "nested_absmax" in parts:
        nested = parts["nested_quant_map"].read()[magnitudes]
        magnitudes = _scaled(nested, parts["nested_absmax"].read(), state["nested_blocksize"])
        magnitudes += np.float32(state["nested_offset"])
    pairs = packed.read().reshape(-1).view(np.uint8)
    codes = np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1)[: math.prod(state["shape"])]
    values = _scaled(parts["quant_map"].read()[codes], magnitudes, state["blocksize"])
    return values.reshape(state["shape"])[rows or ...]


def _read_int8(codes: LazyTensor, row_magnitudes: LazyTensor, rows: slice | None = None) -> Floats:
    return codes.read(rows) * to_float32(row_magnitudes.read(rows))[:, None] / np.float32(127)


def _scaled(values: NDArray[Any], magnitudes: NDArray[Any], block: int) -> Floats:
    return to_float32(values) * np.repeat(to_float32(magnitudes), block)[: len(values)]
