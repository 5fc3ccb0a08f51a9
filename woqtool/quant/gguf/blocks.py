"""The types of GGUF that woq rounds to, and a weight in one of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.quant.gguf.codebooks import codebook_of
from woqtool.quant.gguf.codecs import Blocks, Bytes
from woqtool.quant.gguf.types import GgufType, in_range
from woqtool.quant.grid import Arrays, Feedback, Floats, Rows, Weight

# The search tries breadth ** 2 pairs of a scale and a floor (ggml's "min") for each group. With a codebook, it
# tries `breadth` scales.
BREADTHS = {"plain": 4, "quick": 5, "full": 8}


@dataclass(frozen=True, kw_only=True)
class BlockType(GgufType):
    """A value is step * unit * multiple * level - floor_step * floor_multiple.

    A block has the two steps as fp16, and each of its groups has the two multiples as small integers. In a block of
    one group the multiples are 1.
    """

    levels: Sequence[int]  # in rising order
    codec: Callable[[Blocks], list[Bytes]]
    multiples: tuple[int, int] = (1, 1)  # the range of a group's multiple, inclusive
    has_floor: bool = False
    unit: float = 1  # a power of two

    @property
    def level_count(self) -> int:
        return len(self.levels)

    @property
    def fp16_steps(self) -> int:
        return round(max(map(abs, self.levels)) * self.multiples[1] * self.unit)

    def round(self, name: str, values: NDArray[Any], isa: str, team: _native.ThreadTeam) -> "BlockWeight":
        return self._search(in_range(name, values), None, BREADTHS["plain"], isa, team)

    def search(self, values: Floats, feedback: Feedback, quick: bool, isa: str, team: _native.ThreadTeam) -> Weight:
        return self._search(values, feedback[1:], BREADTHS["quick" if quick else "full"], isa, team)

    def weight(self, arrays: Arrays, k: int) -> "BlockWeight":
        return BlockWeight(self, **arrays)

    def _search(self, values: Floats, feedback: Any, breadth: int, isa: str, team: _native.ThreadTeam) -> "BlockWeight":
        n, k = values.shape
        multiples, floor_multiples = np.empty((2, n, k // self.group_size), np.int8)
        steps, floor_steps = np.empty((2, n, k // self.block_size), np.float32)
        found = (np.empty((n, k), np.int8), multiples, floor_multiples, steps, floor_steps)
        grid = (list(self.levels), self.multiples, self.has_floor, self._codebook())
        _native.search_blocks(values, feedback, *grid, breadth, *found, isa, team)
        return BlockWeight(self, *found)

    def _codebook(self) -> _native.Codebook | None:
        return None


@dataclass(frozen=True, kw_only=True)
class CodebookType(BlockType):
    """A type in which every 4 or 8 consecutive levels are an entry of a codebook, with signs. Its multiples are odd."""

    multiples: tuple[int, int] = (1, 31)
    fallback: str | None = "IQ4_NL"
    has_parity: bool = False  # whether every eight levels have an even number of minuses
    keeps_column_order = True
    clips_outliers = True

    def _codebook(self) -> _native.Codebook:
        return _native.Codebook(codebook_of(self.name), self.unit, self.has_parity)


@dataclass(frozen=True, eq=False)
class BlockWeight(Weight):
    grid: BlockType
    levels: NDArray[np.int8]  # [n, k]
    multiples: NDArray[np.int8]  # [n, groups]
    floor_multiples: NDArray[np.int8]
    steps: Floats  # [n, blocks], with values that fp16 holds exactly
    floor_steps: Floats

    def rows(self, which: Rows) -> "BlockWeight":
        return BlockWeight(self.grid, **{name: array[which] for name, array in self.arrays().items()})

    def codes(self) -> Bytes:
        """Returns the index of each weight's level among the type's levels."""
        indices = np.zeros(256, np.uint8)
        indices[list(self.grid.levels)] = np.arange(self.grid.level_count)
        return indices[self.levels.view(np.uint8)]

    def dequantize(self) -> Floats:
        shape = (*self.steps.shape, self.grid.block_size // self.grid.group_size, 1)
        scales: Floats = (self.steps * self.grid.unit)[..., None, None] * self.multiples.reshape(shape)
        values = scales * self.levels.reshape(*shape[:-1], self.grid.group_size)
        if self.grid.has_floor:
            values -= self.floor_steps[..., None, None] * self.floor_multiples.reshape(shape)
        return values.reshape(self.levels.shape)

    def pack(self) -> Bytes:
        """Returns the n rows of blocks, as the file stores them."""
        integers = (self.codes(), self.levels, self.multiples, self.floor_multiples)
        codes, levels, multiples, floors = (array.reshape(self.steps.size, -1).view(np.uint8) for array in integers)
        fields = self.grid.codec(Blocks(codes, levels, multiples, floors, self.steps, self.floor_steps))
        return np.concatenate(fields, axis=1).reshape(len(self.levels), -1)
