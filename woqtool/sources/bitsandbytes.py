"""Sources that bitsandbytes has quantized, as QLoRA's base models are: NF4, FP4 and LLM.int8."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, first_line
from woqtool.base.text import parse_json
from woqtool.quant.floats import to_float32
from woqtool.sources.stored import LazyTensor
from woqtool.storage.safetensors import TensorSpec

STATE = ".quant_state.bitsandbytes__"  # The type, such as nf4, ends the name. The tensor holds JSON.
FOUR_BIT_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


@dataclass(frozen=True, eq=False)
class FourBitTensor:
    """An NF4 or FP4 weight. Each code picks one of 16 values, which is scaled by its block's largest magnitude. With
    nested quantization those magnitudes are themselves 8-bit codes of the same kind, plus an offset."""

    codes: LazyTensor
    parts: Mapping[str, LazyTensor]
    state: Mapping[str, Any]
    spec: TensorSpec
    streams = False

    def read(self, rows: slice | None = None) -> NDArray[np.float32]:
        parts = {name: part.read() for name, part in self.parts.items()}
        magnitudes = parts["absmax"]
        if "nested_absmax" in parts:
            nested = parts["nested_quant_map"][magnitudes]
            magnitudes = _scaled(nested, parts["nested_absmax"], self.state["nested_blocksize"])
            magnitudes += np.float32(self.state["nested_offset"])
        pairs = self.codes.read().reshape(-1).view(np.uint8)
        codes = np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1)[: self.spec.size]
        values = _scaled(parts["quant_map"][codes], magnitudes, self.state["blocksize"])
        return values.reshape(self.spec.shape)[rows or ...]


@dataclass(frozen=True, eq=False)
class Int8Tensor:
    codes: LazyTensor
    magnitudes: LazyTensor  # the largest magnitude in each row
    streams = True

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(np.dtype(np.float32), self.codes.spec.shape)

    def read(self, rows: slice | None = None) -> NDArray[np.float32]:
        return self.codes.read(rows) * to_float32(self.magnitudes.read(rows))[:, None] / np.float32(127)


def decode_bitsandbytes(stored: Mapping[str, LazyTensor], label: str) -> dict[str, LazyTensor]:
    """Returns the tensors that the float model would have."""
    tensors = dict(stored)
    try:
        for key in stored:
            module, _, leaf = key.rpartition(".")
            if STATE in key:
                weight = key.partition(STATE)[0]
                state = parse_json(tensors.pop(key).read().tobytes(), f"{key} of {label}")
                parts = {
                    name: tensors.pop(f"{weight}.{name}") for name in FOUR_BIT_PARTS if f"{weight}.{name}" in stored
                }
                spec = TensorSpec(np.dtype(np.float32), tuple(state["shape"]))
                tensors[weight] = FourBitTensor(stored[weight], parts, state, spec)
            elif leaf == "SCB":
                layout = tensors.pop(f"{module}.weight_format", None)
                if layout is not None and layout.read().any():
                    raise InputError(f"{label} is in a GPU's own int8 layout. Give the float model.")
                tensors[f"{module}.weight"] = Int8Tensor(stored[f"{module}.weight"], tensors.pop(key))
    except (KeyError, TypeError) as error:
        raise InputError(f"{label} lacks {first_line(error)} of its bitsandbytes state. Fetch it again.") from error
    return tensors


def _scaled(values: NDArray[Any], magnitudes: NDArray[Any], block: int) -> NDArray[np.float32]:
    return to_float32(values) * np.repeat(to_float32(magnitudes), block)[: len(values)]
