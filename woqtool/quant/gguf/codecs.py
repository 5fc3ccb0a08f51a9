"""The byte layout of each type's block. A codec returns the block's fields in order, each with a row for every block.

woq decodes files with the gguf package, which is therefore an independent check of these layouts.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from woqtool.quant.gguf.codebooks import entries_of

Bytes = NDArray[Any]  # uint8, which NumPy's stubs lose track of in arithmetic


class Blocks(NamedTuple):
    codes: Bytes  # [blocks, block_size]: the index of each weight's level
    levels: Bytes  # the levels themselves. Signed values are in two's complement
    multiples: Bytes  # [blocks, groups]
    floors: Bytes
    steps: NDArray[np.float32]  # one for each block
    floor_steps: NDArray[np.float32]


def q4_0(b: Blocks) -> list[Bytes]:
    return [_fp16(b.steps), _weave(b.codes, 4, 16)]


def q4_1(b: Blocks) -> list[Bytes]:
    return [_fp16(b.steps), _fp16(-b.floor_steps), _weave(b.codes, 4, 16)]


def q5_0(b: Blocks) -> list[Bytes]:
    return [_fp16(b.steps), _weave(b.codes >> 4, 1, 1), _weave(b.codes, 4, 16)]


def q5_1(b: Blocks) -> list[Bytes]:
    return [_fp16(b.steps), _fp16(-b.floor_steps), _weave(b.codes >> 4, 1, 1), _weave(b.codes, 4, 16)]


def q8_0(b: Blocks) -> list[Bytes]:
    return [_fp16(b.steps), b.levels]


def q2_k(b: Blocks) -> list[Bytes]:
    return [b.multiples | b.floors << 4, _weave(b.codes, 2, 32), _fp16(b.steps), _fp16(b.floor_steps)]


def q3_k(b: Blocks) -> list[Bytes]:
    scales = [_weave(b.multiples + 32, 4, 8), _weave((b.multiples + 32) >> 4, 2, 4)]
    return [_weave(b.codes >> 2, 1, 32), _weave(b.codes, 2, 32), *scales, _fp16(b.steps)]


def q4_k(b: Blocks) -> list[Bytes]:
    return [*_six_bit_scales(b), _weave(b.codes, 4, 32)]


def q5_k(b: Blocks) -> list[Bytes]:
    return [*_six_bit_scales(b), _weave(b.codes >> 4, 1, 32), _weave(b.codes, 4, 32)]


def q6_k(b: Blocks) -> list[Bytes]:
    return [_weave(b.codes, 4, 64), _weave(b.codes >> 4, 2, 32), b.multiples, _fp16(b.steps)]


def iq4_xs(b: Blocks) -> list[Bytes]:
    scales = [_weave((b.multiples + 32) >> 4, 2, 1), _weave(b.multiples + 32, 4, 1)]
    return [_fp16(b.steps), *scales, _weave(b.codes, 4, 16)]


def iq2_xxs(b: Blocks) -> list[Bytes]:
    entries = entries_of("IQ2_XXS", b.levels.view(np.int8)).astype(np.uint8)
    fields = np.stack([entries.view(np.uint32), _signs_and_scale(b)], axis=2)
    return [_fp16(b.steps), fields.reshape(len(fields), -1).view(np.uint8)]


def iq2_xs(b: Blocks) -> list[Bytes]:
    words = entries_of("IQ2_XS", b.levels.view(np.int8)) | _signs(b).astype(np.uint16) << 9
    return [_fp16(b.steps), words.view(np.uint8), _weave(b.multiples >> 1, 4, 1)]


def iq2_s(b: Blocks) -> list[Bytes]:
    low, high = _low_and_high(entries_of("IQ2_S", b.levels.view(np.int8)))
    return [_fp16(b.steps), low, _signs(b), _weave(high, 2, 1), _weave(b.multiples >> 1, 4, 1)]


def iq3_xxs(b: Blocks) -> list[Bytes]:
    entries = entries_of("IQ3_XXS", b.levels.view(np.int8)).astype(np.uint8)
    return [_fp16(b.steps), entries, _signs_and_scale(b).view(np.uint8)]


def iq3_s(b: Blocks) -> list[Bytes]:
    low, high = _low_and_high(entries_of("IQ3_S", b.levels.view(np.int8)))
    return [_fp16(b.steps), low, _weave(high, 1, 1), _signs(b), _weave(b.multiples >> 1, 4, 1)]


class Mxfp4Blocks(NamedTuple):
    """Rows that a source stores in MXFP4, which pass into a GGUF without being decoded."""

    codes: Bytes  # [n, blocks, 32]
    exponents: Bytes  # [n, blocks]

    def pack(self) -> Bytes:
        fields = [self.exponents.reshape(-1, 1), _weave(self.codes.reshape(-1, 32), 4, 16)]
        return np.concatenate(fields, axis=1).reshape(len(self.codes), -1)


def _fp16(values: NDArray[np.float32]) -> Bytes:
    return values.astype(np.float16).reshape(-1, 1).view(np.uint8)


def _weave(values: NDArray[Any], bits: int, run: int) -> Bytes:
    """Packs the low `bits` of each value. The first `run` values fill the lowest bits of `run` consecutive bytes, the
    next `run` values fill the bits above those, and so on until the bytes are full."""
    layers = (values & 2**bits - 1).reshape(len(values), -1, 8 // bits, run)
    woven = layers[:, :, 0].copy()
    for layer in range(1, 8 // bits):
        woven |= layers[:, :, layer] << bits * layer
    return woven.reshape(len(values), -1)


def _low_and_high(entries: NDArray[np.uint16]) -> tuple[Bytes, Bytes]:
    return entries.astype(np.uint8), (entries >> 8).astype(np.uint8)


def _signs(b: Blocks) -> Bytes:
    """Returns a byte for each eight weights, with a bit set for each negative one."""
    return _weave(b.levels >> 7, 1, 1)


def _signs_and_scale(b: Blocks) -> NDArray[np.uint32]:
    """Returns 32 bits for each group: seven of each eight signs, since parity gives the last, and the multiple."""
    sevens = (_signs(b) & 127).astype(np.uint32).reshape(*b.multiples.shape, 4)
    signs = (sevens << np.arange(0, 28, 7, dtype=np.uint32)).sum(2, dtype=np.uint32)
    return signs | (b.multiples >> 1).astype(np.uint32) << 28


def _six_bit_scales(b: Blocks) -> list[Bytes]:
    """Returns the two steps, and then eight multiples and eight floors of 6 bits each, in 12 bytes. Values 0-3 of each
    kind have a byte each, topped by the high 2 bits of values 4-7. The last 4 bytes hold the low bits of values 4-7."""
    starts = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (b.multiples, b.floors)]
    return [_fp16(b.steps), _fp16(b.floor_steps), *starts, b.multiples[:, 4:] & 15 | b.floors[:, 4:] << 4]
