"""`--gguf-type`: gives every tensor of a float model its place and its type in a GGUF."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError, Unsupported
from woqtool.base.progress import notice_once
from woqtool.base.text import counted
from woqtool.formats.gguf.fit import require_known, runtime_notes
from woqtool.pipeline.output import mtp_name
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.write import PlannedFile, source_record
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.gguf.table import MXFP4, TYPES, type_for_rows
from woqtool.quant.gguf.types import F16, GgufType
from woqtool.sources.mxfp4 import Mxfp4Stack
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.format import source_name
from woqtool.storage.gguf import mtp
from woqtool.storage.gguf.header_writer import HeaderWriter
from woqtool.storage.gguf.metadata import Description
from woqtool.storage.gguf.mixes import MIXES, PURE_TYPES
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.plan import GgufLayer, GgufPlan
from woqtool.storage.plan import UNKNOWN_FINGERPRINT
from woqtool.storage.safetensors import TensorSpec

HEAD_TYPES: dict[object, str] = {2: "Q2_K", 3: "Q3_K", 4: "Q4_K", 8: "Q8_0", "auto": "Q8_0"}
MTP_SETTINGS = {"gguf_type": "Q4_K", "head_bits": 4}  # Its errors only cost some guesses, so it is rounded plainly.


def plan_gguf(source: SourceModel, sites: Sequence[Site], settings: QuantizeSettings) -> GgufPlan:
    """Plans a GGUF that quantizes `sites`. Other matrices become 16-bit floats, and all other tensors 32-bit floats."""
    model, placed = _placed(source, sites, settings)
    plan = _plan(source, model, placed, sites, settings)
    if settings.gguf_type in PURE_TYPES:
        _note_other_types(plan.layers.values(), TYPES[settings.gguf_type])
    packs_head = settings.head_bits != "auto" and any(site.role != "linear" for site in sites)
    for note in runtime_notes(model.config, model.described, packs_head):
        notice_once(note)
    if settings.gguf_type in MIXES:
        return replace(plan, target_bytes=plan.bytes_as_mix(settings.gguf_type, settings.head_bits != "auto"))
    return plan


def plan_mtp(source: SourceModel, labels: Mapping[str, Any], beside: Path) -> PlannedFile | None:
    """Plans the GGUF of the source's block for multi-token prediction, if it has one that llama.cpp can run. It is
    named after the file `beside`. `labels` are options such as `license`."""
    unused = {name: source.specs[name].shape for name in source.ignored if name.startswith(mtp.PREFIX)}
    if not unused:
        return None
    settings, structure = QuantizeSettings.of({**labels, **MTP_SETTINGS}), source.structure
    model, placed = _placed(source, [x for x in structure.sites.values() if x.name not in structure.routers], settings)
    if not model.described.architecture.has_mtp:
        return None
    try:
        placed = mtp.file_places(model.described, placed, unused)
    except Unsupported as tensor:
        notice_once(f"The block for multi-token prediction is left out, since {tensor} is not as llama.cpp needs it.")
        return None
    sites = [source.site(name) for place in placed if place.is_matrix for name in place.layers]
    plan = _plan(source, replace(model, has_mtp=True), placed, sites, settings)
    return PlannedFile(settings, plan, beside.with_name(mtp_name(beside.name)))


def _placed(source: SourceModel, sites: Sequence[Site], settings: QuantizeSettings) -> tuple[Description, list[Place]]:
    record, quantized = source_record(source), {site.weight for site in sites}
    model = Description.of_files(settings.model_name or source_name(record), source.assets.embedded())
    model = replace(
        model, licence=settings.license or record.get("license"), base_model=settings.base_model or _hub_id(record)
    )
    shapes = {name: x.shape for name, x in source.specs.items() if name not in quantized and name not in source.ignored}
    try:
        described = require_known(model.config, model.tokenizer_file)
        return model, places(described, shapes, [_layer(source, site, site.k, settings) for site in sites])
    except Unsupported as feature:
        raise InputError(f"woq's GGUF doesn't cover {feature} of {source.label}. Leave out --gguf-type.") from None


def _plan(
    source: SourceModel, model: Description, placed: list[Place], sites: Sequence[Site], settings: QuantizeSettings
) -> GgufPlan:
    record, units = source_record(source), {name: place.unit for place in placed for name in place.layers}
    layers = {site.name: _layer(source, site, units[site.name], settings) for site in sites}
    matrix_dtype = "bf16" if settings.gguf_type == "BF16" else "fp16"
    return GgufPlan(
        layers=layers,
        floats={
            x.ours: TensorSpec(FLOAT_TYPES[matrix_dtype if x.is_matrix else "fp32"], source.specs[x.ours].shape)
            for x in placed
            if x.layers[0] not in layers
        },
        source=record,
        settings=settings.metadata(),
        target_bytes=settings.target_size,
        places=placed,
        header=HeaderWriter(model, placed, record | {"fingerprint": UNKNOWN_FINGERPRINT}, settings.metadata()),
    )


def _hub_id(record: Mapping[str, Any]) -> str | None:
    return record.get("adapter", {}).get("hub_id") or record.get("hub_id")


def _layer(source: SourceModel, site: Site, unit: int, settings: QuantizeSettings) -> GgufLayer:
    if site.role != "linear":
        kind = type_for_rows(HEAD_TYPES[settings.head_bits], site.k)
    else:
        kind = type_for_rows("Q8_0" if settings.is_sized else str(settings.gguf_type), unit)
    is_mxfp4 = isinstance(source.tensors[site.weight], Mxfp4Stack)
    return GgufLayer(site.name, site.n, site.k, F16, settings.method, site.role, unit, is_mxfp4).with_type(kind)


def _note_other_types(layers: Collection[GgufLayer], wanted: GgufType) -> None:
    if any(layer.grid == MXFP4 for layer in layers):
        notice_once(f"The experts stay in MXFP4, which loses nothing and is no larger than {wanted.name} would be.")
    if others := [layer for layer in layers if layer.role == "linear" and layer.grid not in (wanted, MXFP4)]:
        kinds = " or ".join(dict.fromkeys(layer.grid.name for layer in others))
        notice_once(
            f"{wanted.name} can't hold rows of {others[0].unit}, so {counted(len(others), 'layer')} take "
            f"{kinds}, as with llama-quantize."
        )
