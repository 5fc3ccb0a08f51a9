"""Experts that are published in MXFP4, as gpt-oss's are: 4-bit floats, with a power-of-two scale for each 32."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.sources.stored import LazyTensor, Tensors
from woqtool.storage.safetensors import TensorSpec

BLOCKS, SCALES = "_blocks", "_scales"
MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
VALUES = np.array([*MAGNITUDES, *(-value for value in MAGNITUDES)], np.float32)
PAIRS = np.stack([np.tile(VALUES, 16), VALUES.repeat(16)], axis=1)  # a byte's two values, low nibble first


@dataclass(frozen=True, eq=False)
class Mxfp4Stack:
    """A stack of MXFP4 experts, decoded to the float model's layout: [experts, k, n]."""

    blocks: LazyTensor  # [experts, n, k / 32, 16]
    scales: LazyTensor  # [experts, n, k / 32]: exponents, plus 127
    streams = True

    @property
    def spec(self) -> TensorSpec:
        experts, n, groups = self.scales.spec.shape
        return TensorSpec(np.dtype(np.float32), (experts, 32 * groups, n))

    def read(self, rows: slice | None = None) -> NDArray[np.float32]:
        exponents = self.scales.read(rows).astype(np.int32) - 127
        with np.errstate(over="ignore"):
            values = np.ldexp(PAIRS[self.blocks.read(rows)], exponents[..., None, None])
        return np.ascontiguousarray(values.reshape(*exponents.shape[:2], -1).swapaxes(1, 2))

    def stored(self, expert: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """Returns one expert's codes, [n, k / 32, 32], and its scales' bytes, [n, k / 32], without decoding them."""
        pairs, scales = (part.read(slice(expert, expert + 1))[0] for part in (self.blocks, self.scales))
        return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*scales.shape, 32), scales


def decode_mxfp4(stored: Tensors, label: str) -> Tensors:
    tensors = dict(stored)
    for name in [key.removesuffix(BLOCKS) for key in stored if key.endswith(BLOCKS)]:
        blocks, scales = tensors.pop(name + BLOCKS), tensors.pop(name + SCALES, None)
        shape = blocks.spec.shape
        are_blocks = blocks.spec.dtype == np.uint8 and shape[3:] == (16,)
        if scales is None or not are_blocks or scales.spec != TensorSpec(blocks.spec.dtype, shape[:3]):
            raise InputError(f"{name}{BLOCKS} of {label} lacks scales that fit it. Fetch the model again.")
        tensors[name] = Mxfp4Stack(blocks, scales)
    return tensors
