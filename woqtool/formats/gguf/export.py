"""A checkpoint as a GGUF with the same values."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from woqtool.checkpoint.reader import Checkpoint
from woqtool.errors import InputError, Unsupported
from woqtool.formats.gguf.blocks import exactly
from woqtool.formats.gguf.fit import block_type
from woqtool.formats.gguf.metadata import Description
from woqtool.formats.gguf.names import Place, places
from woqtool.formats.gguf.writer import GgufTensor, GgufWriter
from woqtool.quant.floats import FLOAT_NAMES, to_float32

FLOAT_KINDS = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


def write_gguf(checkpoint: Checkpoint, path: Path) -> None:
    model = Description.of_checkpoint(checkpoint)
    try:
        placed = places([*(f"{name}.weight" for name in checkpoint.layers), *checkpoint.used_floats], model.config)
    except Unsupported as feature:
        raise InputError(f"GGUF has no name for {feature} of {checkpoint.path}. Use another --format.") from None
    read_weight, read_floats = lru_cache(1)(checkpoint.weight), lru_cache(1)(checkpoint.read)

    def quantized(place: Place) -> GgufTensor:
        layer = checkpoint.layers[place.ours.removesuffix(".weight")]
        kind = block_type(layer)

        def read(rows: slice) -> NDArray[Any]:
            weight = read_weight(layer.name).rows(rows)
            return exactly(weight, kind).pack() if kind else weight.dequantize()

        return GgufTensor(place, kind.name if kind else "F32", (layer.n, layer.k), read)

    def floats(place: Place) -> GgufTensor:
        spec = checkpoint.floats[place.ours]
        kept = len(spec.shape) > 1 and spec.dtype in FLOAT_NAMES and not place.theirs.startswith("position")

        def read(rows: slice) -> NDArray[Any]:
            values = (read_floats(place.ours).T if place.flipped else read_floats(place.ours))[rows]
            return values if kept else to_float32(values)

        kind = FLOAT_KINDS[FLOAT_NAMES[spec.dtype]] if kept else "F32"
        return GgufTensor(place, kind, spec.shape[::-1] if place.flipped else spec.shape, read)

    tensors = [floats(place) if place.ours in checkpoint.floats else quantized(place) for place in placed]
    with path.open("xb") as file:
        record = {"source": checkpoint.source, "settings": checkpoint.settings | {"exported": True}}
        GgufWriter(model, tensors, record).write(file, "Exporting")
