"""`--gguf-type`: gives every tensor of a float model its place and its type in a GGUF."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from woqtool.base.errors import InputError, Unsupported
from woqtool.base.progress import notice_once
from woqtool.base.text import counted
from woqtool.formats.gguf.fit import require_known, runtime_notes
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.write import source_record
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.gguf.table import MXFP4, TYPES, type_for_rows
from woqtool.quant.gguf.types import F16, GgufType
from woqtool.sources.mxfp4 import Mxfp4Stack
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.format import source_name
from woqtool.storage.gguf.header_writer import HeaderWriter
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.mixes import MIXES, PURE_TYPES
from woqtool.storage.gguf.mtp import mtp_places
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.plan import GgufLayer, GgufPlan
from woqtool.storage.gguf.settings import GgufModel
from woqtool.storage.plan import UNKNOWN_FINGERPRINT
from woqtool.storage.safetensors import TensorSpec

HEAD_TYPES: dict[object, str] = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 8: "Q8_0", "auto": "Q8_0"}
# Plain rounding to fewer bits would spoil the guesses of the block for multi-token prediction.
LEAST_MTP_TYPE = TYPES["Q4_K"]


def plan_gguf(source: SourceModel, sites: Sequence[Site], settings: QuantizeSettings) -> GgufPlan:
    """Plans a GGUF that quantizes `sites`. Other matrices become 16-bit floats, and all other tensors 32-bit floats."""
    record, quantized = source_record(source), {site.weight for site in sites}
    model = Description.of_files(settings.model_name or source_name(record), source.assets.embedded())
    model = replace(
        model, licence=settings.license or record.get("license"), base_model=settings.base_model or _hub_id(record)
    )
    shapes = {name: x.shape for name, x in source.specs.items() if name not in quantized and name not in source.ignored}
    try:
        described = require_known(model.config, model.tokenizer_file)
        placed = places(described, shapes, [_layer(source, site, site.k, settings) for site in sites])
    except Unsupported as feature:
        raise InputError(f"woq's GGUF doesn't cover {feature} of {source.label}. Leave out --gguf-type.") from None
    units = {name: place.unit for place in placed for name in place.layers}
    layers = {site.name: _layer(source, site, units[site.name], settings) for site in sites}
    if settings.gguf_type in PURE_TYPES:
        _note_other_types(layers.values(), TYPES[settings.gguf_type])
    packs_head = settings.head_bits != "auto" and any(site.role != "linear" for site in sites)
    for note in runtime_notes(model.config, described, packs_head):
        notice_once(note)
    mtp = _mtp_places(source, described, placed)
    model, placed = replace(model, has_mtp=bool(mtp)), placed + mtp
    mtp_floats = {place.ours: place.shape for place in mtp if not place.is_matrix}
    shapes |= mtp_floats
    matrix_dtype = "bf16" if settings.gguf_type == "BF16" else "fp16"
    plan = GgufPlan(
        layers=layers,
        floats={
            place.ours: TensorSpec(FLOAT_TYPES[matrix_dtype if place.is_matrix else "fp32"], shapes[place.ours])
            for place in placed
            if place.ours in shapes
        },
        ignored=list(mtp_floats),
        mtp_layers={
            name: _mtp_layer(source.site(name), settings) for place in mtp if place.is_matrix for name in place.layers
        },
        source=record,
        settings=settings.metadata(),
        target_bytes=settings.target_size,
        places=placed,
        header=HeaderWriter(model, placed, record | {"fingerprint": UNKNOWN_FINGERPRINT}, settings.metadata()),
    )
    if settings.gguf_type in MIXES:
        return replace(plan, target_bytes=plan.bytes_as_mix(settings.gguf_type, settings.head_bits != "auto"))
    return plan


def _hub_id(record: Mapping[str, Any]) -> str | None:
    return record.get("adapter", {}).get("hub_id") or record.get("hub_id")


def _layer(source: SourceModel, site: Site, unit: int, settings: QuantizeSettings) -> GgufLayer:
    if site.role != "linear":
        kind = type_for_rows(HEAD_TYPES[settings.head_bits], site.k)
    else:
        kind = type_for_rows("Q8_0" if settings.is_sized else str(settings.gguf_type), unit)
    is_mxfp4 = isinstance(source.tensors[site.weight], Mxfp4Stack)
    return GgufLayer(site.name, site.n, site.k, F16, settings.method, site.role, unit, is_mxfp4).with_type(kind)


def _mtp_places(source: SourceModel, described: GgufModel, placed: Sequence[Place]) -> list[Place]:
    try:
        return mtp_places(described, placed, {name: source.specs[name].shape for name in source.ignored})
    except Unsupported as tensor:
        notice_once(f"The block for multi-token prediction is left out, since {tensor} is not as llama.cpp needs it.")
        return []


def _mtp_layer(site: Site, settings: QuantizeSettings) -> GgufLayer:
    asked = TYPES[settings.gguf_type] if settings.gguf_type in PURE_TYPES else LEAST_MTP_TYPE
    kind = type_for_rows((asked if asked.bits >= 4 else LEAST_MTP_TYPE).name, site.k)
    return GgufLayer(site.name, site.n, site.k, kind, "rtn", site.role, site.k)


def _note_other_types(layers: Collection[GgufLayer], wanted: GgufType) -> None:
    if any(layer.grid == MXFP4 for layer in layers):
        notice_once(f"The experts stay in MXFP4, which loses nothing and is no larger than {wanted.name} would be.")
    if others := [layer for layer in layers if layer.role == "linear" and layer.grid not in (wanted, MXFP4)]:
        kinds = " or ".join(dict.fromkeys(layer.grid.name for layer in others))
        notice_once(
            f"{wanted.name} can't hold rows of {others[0].unit}, so {counted(len(others), 'layer')} take "
            f"{kinds}, as with llama-quantize."
        )
