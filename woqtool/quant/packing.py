"""The checkpoint's bit stream, in NumPy: code k of a row starts at bit k * bits, least significant bit first.

Plain rounding packs codes in native code. This module is for zero points, and for checks independent of that code.
"""

import numpy as np
from numpy.typing import NDArray


def packed_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def pack(codes: NDArray[np.uint8], bits: int) -> NDArray[np.int32]:
    """Packs [rows, count] codes into [rows, packed_words(count, bits)] words."""
    rows, count = codes.shape
    eights = np.pad(codes, ((0, 0), (0, -count % 32))).reshape(rows, -1, 8)
    words = np.zeros(eights.shape[:2], np.uint64)  # eight codes fill exactly `bits` bytes
    for i in range(8):
        words |= eights[..., i].astype(np.uint64) << np.uint64(i * bits)
    stream = words.view(np.uint8).reshape(rows, -1, 8)[..., :bits].reshape(rows, -1)
    return np.ascontiguousarray(stream[:, : 4 * packed_words(count, bits)]).view(np.int32)


def unpack(packed: NDArray[np.int32], bits: int, count: int) -> NDArray[np.uint8]:
    stream = np.ascontiguousarray(packed).view(np.uint8)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % bits))).reshape(len(packed), -1, bits)
    codes = np.empty((*stream.shape[:2], 8), np.uint8)
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        code = stream[..., byte] >> shift
        if shift + bits > 8:
            code |= stream[..., byte + 1] << (8 - shift)
        codes[..., i] = code & (2**bits - 1)
    return np.ascontiguousarray(codes.reshape(len(packed), -1)[:, :count])
