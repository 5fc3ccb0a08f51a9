"""`--gguf-type`: what becomes of every tensor in a GGUF that is made straight from the float model, and its writing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.calibration.job import Solution
from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.container import TensorSpec
from woqtool.checkpoint.writer import FINGERPRINT_DIGITS, Manifest
from woqtool.errors import InputError, Unsupported
from woqtool.files import atomic_write
from woqtool.formats.contents import Contents
from woqtool.formats.gguf.architectures import architecture_of, read_settings
from woqtool.formats.gguf.blocks import BlockWeight, round_blocks, within_fp16
from woqtool.formats.gguf.fit import require_known, runtime_notes
from woqtool.formats.gguf.metadata import Description
from woqtool.formats.gguf.mixes import type_in_mix
from woqtool.formats.gguf.names import Place, places
from woqtool.formats.gguf.types import F16, TYPES, BlockLayer, BlockType, holding
from woqtool.formats.gguf.writer import GgufTensor, GgufWriter, aligned
from woqtool.models.source import SourceModel
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.progress import notice_once
from woqtool.quant.floats import to_float32
from woqtool.quant.rounding import not_finite
from woqtool.runtime.options import Runtime
from woqtool.text import counted

HEAD_TYPES: dict[object, str] = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 8: "Q8_0", "auto": "Q8_0"}


@dataclass(frozen=True)
class GgufPlan:
    """As a checkpoint's Manifest. Matrices that are not among its layers become 16-bit floats."""

    base: Manifest  # a checkpoint of the same model, with the same layers
    model: Description
    places: Sequence[Place]
    layers: Sequence[BlockLayer]
    settings: Mapping[str, Any]
    other_bytes: int = 0  # of all but the layers
    solved: Mapping[str, Any] = field(default_factory=dict)

    @property
    def source(self) -> Mapping[str, Any]:
        return self.base.source

    @property
    def ignored(self) -> Sequence[str]:
        return ()

    @property
    def floats(self) -> dict[str, TensorSpec]:
        return {
            name: TensorSpec(np.dtype(np.float16 if len(spec.shape) > 1 else np.float32), spec.shape)
            for name, spec in self.base.floats.items()
            if name not in self.base.ignored
        }

    @property
    def file_bytes(self) -> int:
        return self.other_bytes + sum(aligned(layer.nbytes) for layer in self.layers)

    def writer(self, read: Callable[[Place, slice], NDArray[Any]]) -> GgufWriter:
        layers, floats, tensors = {f"{layer.name}.weight": layer for layer in self.layers}, self.floats, []
        for place in self.places:
            if layer := layers.get(place.ours):
                kind, shape = layer.kind.name, (layer.n, layer.k)
            else:
                shape = floats[place.ours].shape[:: -1 if place.flipped else 1]  # type: ignore[assignment]
                kind = "F16" if len(shape) > 1 else "F32"
            tensors.append(GgufTensor(place, kind, shape, partial(read, place)))
        source = {**self.source, "fingerprint": "0" * FINGERPRINT_DIGITS}
        return GgufWriter(self.model, tensors, {"source": source, "settings": self.base.settings})

    def in_mix(self, mix: str, head_is_chosen: bool) -> "GgufPlan":
        """With the types that llama-quantize would give it."""
        depth = read_settings(self.model.config, architecture_of(self.model.config))["block_count"]
        names = {place.ours: place.theirs for place in self.places}
        head = "output.weight" if "output.weight" in names.values() else "token_embd.weight"

        def typed(layer: BlockLayer) -> BlockLayer:
            name = names[f"{layer.name}.weight"]
            return replace(layer, kind=type_in_mix(mix, name, layer.k, depth, name == head))

        return replace(self, layers=[x if head_is_chosen and x.role != "linear" else typed(x) for x in self.layers])


def plan_gguf(source: SourceModel, base: Manifest, settings: QuantizeSettings) -> GgufPlan:
    contents = Contents.planned(base)
    try:
        architecture = require_known(contents)
        names = [*(f"{layer.name}.weight" for layer in base.layers), *contents.floats]
        placed = places(names, contents.resolved("config.json"))
    except Unsupported as feature:
        raise InputError(f"woq's GGUF doesn't cover {feature} of {source.label}. Leave out --gguf-type.") from None

    def kind_of(layer: fmt.Layer) -> BlockType:
        if layer.role != "linear":
            return holding(HEAD_TYPES[settings.head_bits], layer.k)
        return holding("Q8_0" if settings.is_sized else str(settings.gguf_type), layer.k)

    layers = [BlockLayer(x.name, x.n, x.k, kind_of(x), settings.method, x.role) for x in base.layers]
    wanted = TYPES.get(str(settings.gguf_type))
    if others := [layer for layer in layers if wanted and layer.role == "linear" and layer.kind != wanted]:
        kinds = " or ".join(dict.fromkeys(layer.kind.name for layer in others))
        notice_once(
            f"{settings.gguf_type} can't hold rows of {others[0].k}, so {counted(len(others), 'layer')} take {kinds}, "
            "as with llama-quantize."
        )
    packs_head = settings.head_bits != "auto" and any(layer.role != "linear" for layer in layers)
    for note in runtime_notes(contents, architecture, packs_head):
        notice_once(note)
    model = Description.of_files(fmt.source_name(base.source), base.blobs)
    plan = GgufPlan(base, model, placed, layers, base.settings)
    return replace(plan, other_bytes=plan.writer(lambda *_: np.empty(0)).file_bytes - plan.file_bytes)


def write_gguf(
    source: SourceModel, plan: GgufPlan, output: Path, runtime: Runtime, force: bool, solved: Solution
) -> None:
    """Layers that are not among `solved` are rounded plainly."""
    layers, team = {f"{layer.name}.weight": layer for layer in plan.layers}, runtime.team()
    solution = lru_cache(1)(lambda name: solved[name]())

    def read(place: Place, rows: slice) -> NDArray[Any]:
        layer = layers.get(place.ours)
        if layer and layer.name in solved:
            weight = solution(layer.name)
            assert isinstance(weight, BlockWeight)
            return weight.rows(rows).pack()
        is_whole = place.flipped or len(source.specs[place.ours].shape) == 1
        values = source.read(place.ours).T if is_whole else source.read(place.ours, rows)
        if layer and layer.kind != F16:
            return round_blocks(place.ours, values, layer.kind, runtime.isa, team).pack()
        if values.ndim > 1:
            return within_fp16(place.ours, values).astype(np.float16)
        if not np.isfinite(values := to_float32(values)).all():
            raise not_finite(place.ours)
        return values

    def facts() -> dict[str, Any]:
        fingerprint = source.fingerprint()
        source.location.require_unchanged()
        return {"source": {**plan.source, "fingerprint": fingerprint}, "settings": plan.settings}

    with atomic_write(output, force) as file:  # opened before the download, so that a bad path fails at once
        source.download()
        plan.writer(read).write(file, "Writing" if solved else "Quantizing", facts)
