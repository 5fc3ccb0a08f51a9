"""Exports a checkpoint as a GGUF with the same values."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, Unsupported
from woqtool.formats.gguf.fit import block_type
from woqtool.formats.packing import fp16_scales, regrouped
from woqtool.quant.gguf.blocks import BlockType, BlockWeight
from woqtool.quant.gguf.types import F32, FLOAT_TYPES_BY_DTYPE, FloatWeight
from woqtool.quant.grid import Rows, Weight
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.header_writer import HeaderWriter
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.names import places
from woqtool.storage.gguf.plan import GgufLayer, GgufPlan
from woqtool.storage.safetensors import TensorSpec, matrix_runs


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    model = Description.of_checkpoint(checkpoint)
    try:
        shapes = {name: spec.shape for name, spec in checkpoint.used_floats.items()}
        placed = places(model.described, shapes, checkpoint.layers.values())
    except Unsupported as feature:
        raise InputError(f"GGUF has no name for {feature} of {checkpoint.path}. Use another --format.") from None
    layers: dict[str, GgufLayer] = {}
    floats = {}
    for place in placed:
        if spec := checkpoint.floats.get(place.ours):
            keeps_type = place.is_matrix and spec.dtype in FLOAT_TYPES_BY_DTYPE and "position" not in place.theirs
            floats[place.ours] = spec if keeps_type else TensorSpec(np.dtype(np.float32), spec.shape)
            continue
        stack = [checkpoint.layers[name] for name in place.layers]
        kinds = {block_type(layer, place.unit) or F32 for layer in stack}
        kind = kinds.pop() if len(kinds) == 1 else F32  # A stack of experts has one type.
        layers |= {x.name: GgufLayer(x.name, x.n, x.k, kind, x.method, x.role, place.unit) for x in stack}
    settings = {**checkpoint.settings, "exported": True}
    header = HeaderWriter(model, placed, checkpoint.source, settings)
    plan = GgufPlan(
        layers=layers, floats=floats, source=checkpoint.source, settings=settings, places=placed, header=header
    )
    with path.open("xb") as file:
        plan.write(file, _CheckpointValues(checkpoint), "Exporting")


class _CheckpointValues:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def floats(self, name: str) -> list[NDArray[Any]]:
        return [self._checkpoint.read(name)]

    def quantized(self, layer: GgufLayer, rows: Rows | None = None) -> Iterator[Weight]:
        runs = matrix_runs(layer.n, layer.k) if rows is None else [rows]
        for run in map(self._checkpoint.weight(layer.name).rows, runs):
            yield _exactly(run, layer.grid) if isinstance(layer.grid, BlockType) else FloatWeight(F32, run.dequantize())

    def fingerprint(self) -> None:
        """Returns None, since the checkpoint's record of its source has the fingerprint already."""


def _exactly(weight: QuantizedWeight, kind: BlockType) -> BlockWeight:
    """Converts a weight to the type that `block_type` chose. Only scales that fp16 can't hold change its values."""
    weight = regrouped(weight, kind.block_size)
    groups = kind.block_size // kind.group_size
    steps, zeros = fp16_scales(weight).astype(np.float32), weight.zero_points()
    codes = weight.codes().reshape(*steps.shape, -1)
    floors, floor_steps = np.zeros_like(zeros), np.zeros_like(steps)
    if not kind.has_floor:
        codes = codes - zeros[..., None]
    elif groups > 1:
        floors, floor_steps = zeros, steps
    else:  # fp16 holds a bf16 scale times a zero point under 8. A group with a larger one is mirrored.
        turned = zeros >= 8
        codes, steps = np.where(turned[..., None], 15 - codes, codes), np.where(turned, -steps, steps)
        floors, floor_steps = np.ones_like(zeros), steps * np.where(turned, 15 - zeros, zeros)
    floor_multiples = floors.repeat(groups, axis=1).view(np.int8)
    levels = codes.reshape(weight.n, -1).view(np.int8)
    return BlockWeight(kind, levels, np.ones_like(floor_multiples), floor_multiples, steps, floor_steps)
