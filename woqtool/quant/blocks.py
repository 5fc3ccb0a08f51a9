"""A weight on one of GGUF's grids: how it is found, what it decodes to, and its bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.base.errors import InputError
from woqtool.quant.block_types import BlockType
from woqtool.quant.floats import contiguous, to_float32
from woqtool.quant.rounding import not_finite
from woqtool.quant.weight import QuantizedWeight

Bytes = NDArray[np.uint8]
# The order of rounding, the share of each earlier error for each column, and what is left of each column's error.
Feedback = tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]

LARGEST_FP16 = 65504
PLAIN_BREADTH = 4
OUT_OF_RANGE_ADVICE = "Leave out --gguf-type. For a GGUF, also --skip that layer, and then use `woq export`."


@dataclass(frozen=True, eq=False)
class BlockWeight:
    kind: BlockType
    levels: NDArray[np.int8]  # [n, k]
    multiples: NDArray[np.int8]  # [n, groups]
    floor_multiples: NDArray[np.int8]
    steps: NDArray[np.float32]  # [n, blocks]: values that fp16 holds exactly
    floor_steps: NDArray[np.float32]

    @property
    def parts(self) -> tuple[NDArray[Any], ...]:
        return self.levels, self.multiples, self.floor_multiples, self.steps, self.floor_steps

    def rows(self, which: slice | NDArray[np.intp]) -> "BlockWeight":
        return BlockWeight(self.kind, *(part[which] for part in self.parts))

    def codes(self) -> Bytes:
        """Each level's place among the type's."""
        places = np.zeros(256, np.uint8)
        places[list(self.kind.levels)] = np.arange(len(self.kind.levels))
        return places[self.levels.view(np.uint8)]

    def dequantize(self) -> NDArray[np.float32]:
        shape = (*self.steps.shape, self.kind.block_size // self.kind.group_size, 1)
        scales = self.steps[..., None, None] * self.multiples.reshape(shape)
        values = scales * self.levels.reshape(*shape[:-1], self.kind.group_size)
        if self.kind.has_floor:
            values -= self.floor_steps[..., None, None] * self.floor_multiples.reshape(shape)
        return values.reshape(self.levels.shape)

    def pack(self) -> Bytes:
        """[n, bytes], as the file has them."""
        return np.concatenate(_fields(self), axis=1).reshape(len(self.levels), -1)


AnyWeight = QuantizedWeight | BlockWeight


def search_blocks(
    weights: NDArray[np.float32],
    kind: BlockType,
    feedback: Feedback | None,
    breadth: int,
    isa: str,
    team: _native.ThreadTeam,
) -> BlockWeight:
    """Each group tries `breadth` squared grids. The result depends on neither the ISA nor the threads."""
    n, k = weights.shape
    levels = np.empty((n, k), np.int8)
    multiples, floor_multiples = np.empty((2, n, k // kind.group_size), np.int8)
    steps, floor_steps = np.empty((2, n, k // kind.block_size), np.float32)
    grid, parts = (
        (list(kind.levels), kind.multiples, kind.has_floor),
        (levels, multiples, floor_multiples, steps, floor_steps),
    )
    _native.search_blocks(weights, feedback, *grid, breadth, *parts, isa, team)
    return BlockWeight(kind, *parts)


def round_blocks(name: str, weights: NDArray[Any], kind: BlockType, isa: str, team: _native.ThreadTeam) -> BlockWeight:
    """Each weight takes its nearest level. `name` is for errors."""
    return search_blocks(within_fp16(name, weights), kind, None, PLAIN_BREADTH, isa, team)


def within_fp16(name: str, weights: NDArray[Any]) -> NDArray[np.float32]:
    values = to_float32(contiguous(weights))
    if not np.isfinite(largest := np.abs(values).max()):
        raise not_finite(name)
    if largest > LARGEST_FP16:
        raise InputError(f"{name} holds {largest:.3g}, too large for GGUF's 16-bit floats. {OUT_OF_RANGE_ADVICE}")
    return values


def pack_mxfp4(codes: Bytes, scales: Bytes) -> Bytes:
    """Returns [n, bytes] as the file has them, from [n, blocks, 32] codes and each block's exponent."""
    fields = [scales.reshape(-1, 1), _weave(codes.reshape(-1, 32), 4, 16)]
    return np.concatenate(fields, axis=1).reshape(len(codes), -1)


def _fields(weight: BlockWeight) -> list[NDArray[Any]]:
    """Those of a block, in order, each with a row for every block."""
    kind, blocks = weight.kind, weight.steps.size
    codes = weight.codes().reshape(blocks, -1)
    multiples, floors = (part.reshape(blocks, -1).view(np.uint8) for part in (weight.multiples, weight.floor_multiples))
    step, floor_step = _fp16(weight.steps), _fp16(weight.floor_steps)
    match kind.name:
        case "Q4_0" | "IQ4_NL":
            return [step, _weave(codes, 4, 16)]
        case "Q4_1":
            return [step, _fp16(-weight.floor_steps), _weave(codes, 4, 16)]
        case "Q5_0":
            return [step, _weave(codes >> 4, 1, 1), _weave(codes, 4, 16)]
        case "Q5_1":
            return [step, _fp16(-weight.floor_steps), _weave(codes >> 4, 1, 1), _weave(codes, 4, 16)]
        case "Q8_0":
            return [step, weight.levels.reshape(blocks, -1).view(np.uint8)]
        case "Q2_K":
            return [multiples | floors << 4, _weave(codes, 2, 32), step, floor_step]
        case "Q3_K":
            raised = multiples + 32
            return [
                _weave(codes >> 2, 1, 32),
                _weave(codes, 2, 32),
                _weave(raised, 4, 8),
                _weave(raised >> 4, 2, 4),
                step,
            ]
        case "Q4_K":
            return [step, floor_step, *_six_bit_pairs(multiples, floors), _weave(codes, 4, 32)]
        case "Q5_K":
            pairs = _six_bit_pairs(multiples, floors)
            return [step, floor_step, *pairs, _weave(codes >> 4, 1, 32), _weave(codes, 4, 32)]
        case "Q6_K":
            return [_weave(codes, 4, 64), _weave(codes >> 4, 2, 32), multiples, step]
        case "IQ4_XS":
            raised = multiples + 32
            return [step, _weave(raised >> 4, 2, 1), _weave(raised, 4, 1), _weave(codes, 4, 16)]
    raise AssertionError(kind.name)


def _fp16(values: NDArray[np.float32]) -> Bytes:
    return values.astype(np.float16).reshape(-1, 1).view(np.uint8)


def _weave(values: NDArray[Any], bits: int, run: int) -> Bytes:
    """The low `bits` of each value. A run of bytes has so many values in its lowest bits, the next above them, etc."""
    layers = (values & 2**bits - 1).reshape(len(values), -1, 8 // bits, run)
    woven = layers[:, :, 0].copy()
    for layer in range(1, 8 // bits):
        woven |= layers[:, :, layer] << bits * layer
    return woven.reshape(len(values), -1)


def _six_bit_pairs(multiples: Bytes, floors: Bytes) -> list[NDArray[Any]]:
    """The first four of each have a byte, whose two top bits are those of the last four. Their other bits follow."""
    starts = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (multiples, floors)]
    return [*starts, multiples[:, 4:] & 15 | floors[:, 4:] << 4]
