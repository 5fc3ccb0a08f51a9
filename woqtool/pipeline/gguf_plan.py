"""`--gguf-type`: what becomes of every tensor in a GGUF that is made straight from the float model, and its writing."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, Unsupported
from woqtool.base.files import atomic_write
from woqtool.base.progress import notice_once
from woqtool.base.text import counted
from woqtool.calibration.job import Solution
from woqtool.formats.contents import Contents
from woqtool.formats.gguf.fit import require_known, runtime_notes
from woqtool.pipeline.gguf_range import require_no_gguf_underflow
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.block_types import F16, F32, MXFP4, TYPES, BlockLayer, BlockType, holding
from woqtool.quant.blocks import BlockWeight, pack_mxfp4, round_blocks, within_fp16
from woqtool.quant.floats import to_float32
from woqtool.quant.rounding import not_finite
from woqtool.runtime.options import Runtime
from woqtool.sources.gguf_places import source_rows
from woqtool.sources.mxfp4 import Mxfp4Stack
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.plan import FINGERPRINT_DIGITS, CheckpointPlan
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.mixes import type_in_mix
from woqtool.storage.gguf.names import Order, Place, places
from woqtool.storage.gguf.writer import GgufTensor, GgufWriter, aligned
from woqtool.storage.safetensors import TensorSpec

HEAD_TYPES: dict[object, str] = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 8: "Q8_0", "auto": "Q8_0"}


@dataclass(frozen=True)
class GgufPlan:
    """As a checkpoint's CheckpointPlan. Matrices that are not among its layers become 16-bit floats."""

    base: CheckpointPlan  # a checkpoint of the same model, with the same layers
    model: Description
    places: Sequence[Place]
    layers: Sequence[BlockLayer]
    settings: Mapping[str, Any]
    header_bytes: int = 0  # with any tensors of RoPE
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
            place.ours: TensorSpec(np.dtype(np.float16 if place.is_matrix else np.float32), spec.shape)
            for place in self.places
            if (spec := self.base.floats.get(place.ours))
        }

    @cached_property
    def kinds(self) -> dict[Place, BlockType]:
        by_name = {layer.name: layer.kind for layer in self.layers}
        return {place: by_name.get(place.layers[0], F16) if place.is_matrix else F32 for place in self.places}

    @property
    def file_bytes(self) -> int:
        return self.header_bytes + sum(aligned(kind.row_bytes(math.prod(x.shape))) for x, kind in self.kinds.items())

    def writer(self, runs: Callable[[Place], Iterable[NDArray[Any]]]) -> GgufWriter:
        tensors = [GgufTensor(x.theirs, kind.name, x.shape, partial(runs, x)) for x, kind in self.kinds.items()]
        source = {**self.source, "fingerprint": "0" * FINGERPRINT_DIGITS}
        record = {"source": source, "settings": self.base.settings}
        return GgufWriter(self.model, tensors, record, self.settings["gguf_type"])

    def in_mix(self, mix: str, head_is_chosen: bool) -> "GgufPlan":
        """With the types that llama-quantize would give it."""
        depth = self.model.described.settings["block_count"]
        names = {name: place.theirs for place in self.places for name in place.layers}
        head = "output.weight" if "output.weight" in names.values() else "token_embd.weight"

        def typed(layer: BlockLayer) -> BlockLayer:
            name = names[layer.name]
            return layer.of_kind(type_in_mix(mix, name, layer.unit, depth, name == head))

        return replace(self, layers=[x if head_is_chosen and x.role != "linear" else typed(x) for x in self.layers])


def plan_gguf(source: SourceModel, base: CheckpointPlan, settings: QuantizeSettings) -> GgufPlan:
    contents = Contents.planned(base)
    try:
        described = require_known(contents)
        placed = places(described, {name: spec.shape for name, spec in contents.floats.items()}, base.layers)
    except Unsupported as feature:
        raise InputError(f"woq's GGUF doesn't cover {feature} of {source.label}. Leave out --gguf-type.") from None

    units = {name: place.unit for place in placed for name in place.layers}

    def kind_of(layer: fmt.PackedLayer) -> BlockType:
        if layer.role != "linear":
            return holding(HEAD_TYPES[settings.head_bits], layer.k)
        return holding("Q8_0" if settings.is_sized else str(settings.gguf_type), units[layer.name])

    def typed(x: fmt.PackedLayer) -> BlockLayer:
        is_mxfp4 = isinstance(source.tensors[source.structure.sites[x.name].weight], Mxfp4Stack)
        return BlockLayer(x.name, x.n, x.k, F16, settings.method, x.role, units[x.name], is_mxfp4).of_kind(kind_of(x))

    layers = list(map(typed, base.layers))
    wanted = TYPES.get(str(settings.gguf_type))
    if wanted and any(layer.kind == MXFP4 for layer in layers):
        notice_once(f"The experts stay in MXFP4, which loses nothing and is no larger than {wanted.name} would be.")
    if others := [x for x in layers if wanted and x.role == "linear" and x.kind not in (wanted, MXFP4)]:
        kinds = " or ".join(dict.fromkeys(layer.kind.name for layer in others))
        notice_once(
            f"{settings.gguf_type} can't hold rows of {others[0].unit}, so {counted(len(others), 'layer')} take "
            f"{kinds}, as with llama-quantize."
        )
    packs_head = settings.head_bits != "auto" and any(layer.role != "linear" for layer in layers)
    for note in runtime_notes(contents, described, packs_head):
        notice_once(note)
    model = Description.of_files(fmt.source_name(base.source), base.blobs)
    plan = GgufPlan(base, model, placed, layers, base.settings)
    return replace(plan, header_bytes=plan.writer(lambda _: ()).file_bytes - plan.file_bytes)


def write_gguf(
    source: SourceModel, plan: GgufPlan, output: Path, runtime: Runtime, force: bool, solved: Solution
) -> None:
    """Layers that are not among `solved` are rounded plainly."""
    team, solution = runtime.team(), lru_cache(1)(lambda name: solved[name]())

    def piece(place: Place, kind: BlockType, expert: int, rows: slice | Order) -> NDArray[Any]:
        if (name := place.layers[expert]) in solved:
            weight = solution(name)
            assert isinstance(weight, BlockWeight)
            return weight.rows(rows).pack()
        if kind == MXFP4:
            stack = source.tensors[place.ours]
            assert isinstance(stack, Mxfp4Stack)
            return pack_mxfp4(*(part[rows] for part in stack.stored(expert)))
        values = source_rows(source, place, expert, rows)
        if kind == F16:
            return within_fp16(place.ours, values).astype(np.float16)
        return round_blocks(place.ours, values, kind, runtime.isa, team).pack()

    def runs(place: Place) -> Iterable[NDArray[Any]]:
        if place.is_matrix:
            return (place.with_columns(piece(place, plan.kinds[place], *which)) for which in place.pieces())
        if not np.isfinite(values := place.arrange(to_float32(source.read(place.ours)))).all():
            raise not_finite(place.ours)
        return [values]

    def facts() -> dict[str, Any]:
        fingerprint = source.fingerprint()
        source.location.require_unchanged()
        return {"source": {**plan.source, "fingerprint": fingerprint}, "settings": plan.settings}

    with atomic_write(output, force) as file:  # opened before the download, so that a bad path fails at once
        source.download()
        if not solved:  # A method's run has checked this at its start.
            require_no_gguf_underflow(source, plan, runtime)
        plan.writer(runs).write(file, "Writing" if solved else "Quantizing", facts)
