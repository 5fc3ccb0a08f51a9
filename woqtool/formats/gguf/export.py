"""A checkpoint as a GGUF with the same values."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, Unsupported
from woqtool.formats.gguf.fit import block_type
from woqtool.formats.packing import fp16_scales, regrouped
from woqtool.quant.block_types import BlockType
from woqtool.quant.blocks import BlockWeight
from woqtool.quant.floats import FLOAT_NAMES, to_float32
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.writer import GgufTensor, GgufWriter

FLOAT_KINDS = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    model = Description.of_checkpoint(checkpoint)
    try:
        shapes = {name: spec.shape for name, spec in checkpoint.used_floats.items()}
        placed = places(model.described, shapes, checkpoint.layers.values())
    except Unsupported as feature:
        raise InputError(f"GGUF has no name for {feature} of {checkpoint.path}. Use another --format.") from None
    read_weight = lru_cache(1)(checkpoint.weight)

    def quantized(place: Place) -> GgufTensor:
        kinds = {block_type(checkpoint.layers[name], place.unit) for name in place.layers}
        kind = kinds.pop() if len(kinds) == 1 else None  # a stack has one type

        def runs() -> Iterator[NDArray[Any]]:
            for expert, rows in place.pieces():
                weight = read_weight(place.layers[expert]).rows(rows)
                yield place.with_columns(exactly(weight, kind).pack() if kind else weight.dequantize())

        return GgufTensor(place.theirs, kind.name if kind else "F32", place.shape, runs)

    def floats(place: Place) -> GgufTensor:
        dtype = checkpoint.floats[place.ours].dtype
        kept = place.is_matrix and dtype in FLOAT_NAMES and not place.theirs.startswith("position")

        def runs() -> Iterator[NDArray[Any]]:
            values = checkpoint.read(place.ours)
            yield place.arrange(values if kept else to_float32(values))

        return GgufTensor(place.theirs, FLOAT_KINDS[FLOAT_NAMES[dtype]] if kept else "F32", place.shape, runs)

    tensors = [floats(place) if place.ours in checkpoint.floats else quantized(place) for place in placed]
    with path.open("xb") as file:
        record = {"source": checkpoint.source, "settings": checkpoint.settings | {"exported": True}}
        GgufWriter(model, tensors, record).write(file, "Exporting")


def exactly(weight: QuantizedWeight, kind: BlockType) -> BlockWeight:
    """The same values, but for scales that fp16 can't hold, in the type that `fit.block_type` chose."""
    weight = regrouped(weight, kind.block_size)
    groups = kind.block_size // kind.group_size
    steps, zeros = fp16_scales(weight).astype(np.float32), weight.zero_points()
    codes = weight.codes().reshape(*steps.shape, -1)
    floors, floor_steps = np.zeros_like(zeros), np.zeros_like(steps)
    if not kind.has_floor:
        codes = codes - zeros[..., None]
    elif groups > 1:
        floors, floor_steps = zeros, steps
    else:  # fp16 holds a bf16 scale times a zero point under 8. So a grid with a larger one is turned round.
        turned = zeros >= 8
        codes, steps = np.where(turned[..., None], 15 - codes, codes), np.where(turned, -steps, steps)
        floors, floor_steps = np.ones_like(zeros), steps * np.where(turned, 15 - zeros, zeros)
    floor_multiples = floors.repeat(groups, axis=1).view(np.int8)
    levels = codes.reshape(weight.n, -1).view(np.int8)
    return BlockWeight(kind, levels, np.ones_like(floor_multiples), floor_multiples, steps, floor_steps)
