"""The types of GGUF that woq writes, and a layer of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from woqtool.storage.checkpoint.format import PackedLayer


@dataclass(frozen=True)
class BlockType:
    """A value is step * multiple * level - floor_step * floor_multiple. A block has the two steps as fp16, and each of
    its groups has the two multiples as small integers. In a block of one group those are 1."""

    name: str
    block_size: int
    block_bytes: int
    levels: Sequence[int]  # rising. None for floats
    group_size: int = 32
    multiples: tuple[int, int] = (1, 1)  # the least and the most
    has_floor: bool = False

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def steps_to_largest(self) -> int:
        """Returns how many times its step a block's largest weight is."""
        return max(map(abs, self.levels), default=1) * self.multiples[1]

    def row_bytes(self, k: int) -> int:
        return k // self.block_size * self.block_bytes


IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
F16, F32 = BlockType("F16", 1, 2, ()), BlockType("F32", 1, 4, ())
# woq never rounds to MXFP4. It only keeps the blocks of a source that is stored so.
MXFP4 = BlockType("MXFP4", 32, 17, ())
TYPES = {  # from the smallest
    kind.name: kind
    for kind in (
        BlockType("Q2_K", 256, 84, range(4), 16, (0, 15), has_floor=True),
        BlockType("Q3_K", 256, 110, range(-4, 4), 16, (-32, 31)),
        BlockType("IQ4_XS", 256, 136, IQ4_LEVELS, 32, (-32, 31)),
        BlockType("Q4_0", 32, 18, range(-8, 8)),
        BlockType("IQ4_NL", 32, 18, IQ4_LEVELS),
        BlockType("Q4_K", 256, 144, range(16), 32, (0, 63), has_floor=True),
        BlockType("Q4_1", 32, 20, range(16), has_floor=True),
        BlockType("Q5_0", 32, 22, range(-16, 16)),
        BlockType("Q5_K", 256, 176, range(32), 32, (0, 63), has_floor=True),
        BlockType("Q5_1", 32, 24, range(32), has_floor=True),
        BlockType("Q6_K", 256, 210, range(-32, 32), 16, (-128, 127)),
        BlockType("Q8_0", 32, 34, range(-127, 128)),
        F16,
    )
}
# What llama-quantize gives a row that is no multiple of 256.
NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def holding(name: str, k: int) -> BlockType:
    """That type if it can hold rows of k, or else what stands in for it."""
    return next(kind for kind in (TYPES[name], TYPES[NARROW.get(name, name)], F16) if k % kind.block_size == 0)


@dataclass(frozen=True)
class BlockLayer:
    """As a checkpoint's PackedLayer."""

    name: str
    n: int
    k: int
    kind: BlockType
    method: str
    role: str
    unit: int  # its type's blocks must divide this: k, or a run of columns that the file moves as one
    is_mxfp4_in_source: bool = False

    @property
    def nbytes(self) -> int:
        return self.n * self.kind.row_bytes(self.k)

    def of_kind(self, kind: BlockType) -> "BlockLayer":
        """Returns the layer in that type, or in the source's own MXFP4 if that is no larger, since it loses nothing."""
        return replace(self, kind=MXFP4 if self.is_mxfp4_in_source and kind.bits >= MXFP4.bits else kind)

    def metadata(self) -> dict[str, Any]:
        return {"type": self.kind.name, "method": self.method}


AnyLayer = PackedLayer | BlockLayer


def is_quantized(layer: AnyLayer) -> bool:
    """Whether woq rounds it, as opposed to keeping the source's values."""
    return isinstance(layer, PackedLayer) or layer.kind not in (F16, MXFP4)
