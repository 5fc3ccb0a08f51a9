"""Decides what becomes of every tensor, from headers alone."""

import fnmatch
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from woqtool.base.errors import InputError, nearest
from woqtool.base.progress import notice_once
from woqtool.base.text import human_bytes
from woqtool.formats.contents import Contents
from woqtool.methods.mixed_bits.widths import widest_within
from woqtool.pipeline.presets import require_exportable
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.sizing import fitted, reachable
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.plan import CheckpointPlan

if TYPE_CHECKING:
    from woqtool.pipeline.write import AnyPlan
    from woqtool.sources.structure import Structure

# Convolutions and state matrices of hybrid models stay far below this.
MAX_UNQUANTIZABLE_SHARE = 0.2


def make_plan(source: SourceModel, settings: QuantizeSettings) -> "AnyPlan":
    """Where a run will measure the layers to fill a size, this takes them to matter alike."""
    plan: Any = plan_checkpoint(source, settings)
    if settings.gguf_type:
        from woqtool.pipeline.gguf_plan import plan_gguf

        plan = plan_gguf(source, plan, settings)
    if not settings.is_sized:
        return plan
    if (most := reachable(plan, settings)[1]) < 0.99 * (settings.target_size or 0):
        notice_once(f"The largest file that these settings can make takes {human_bytes(most)}, so it will be that.")
    return fitted(plan, settings, {})


def plan_checkpoint(source: SourceModel, settings: QuantizeSettings) -> CheckpointPlan:
    structure, assets = source.structure, source.assets
    _refuse_large_floats(structure, source.label)
    skipped = _skipped_weights(structure, settings.skip)

    def method_of(role: str) -> str:
        return settings.method if role == "linear" or settings.solves_ends else "rtn"

    layers = [
        fmt.PackedLayer(site.name, site.n, site.k, scheme, method_of(site.role), site.role)
        for site in structure.sites.values()
        if site.weight not in skipped
        and site.name not in structure.routers
        and (scheme := settings.scheme_for(site.role, site.k))
    ]
    if not layers:
        raise InputError("--skip leaves nothing to quantize. Narrow its patterns.")
    if settings.target_bits is not None:  # until they are measured
        layers = widest_within(layers, settings.target_bits)
    quantized = {structure.sites[layer.name].weight for layer in layers}
    reserved = {name for layer in layers for name in layer.tensors()}
    if clashes := [name for name in source.ignored if name in reserved or name.startswith("woq.")]:
        raise InputError(f"{source.label} has a tensor named {clashes[0]}, a name that woq needs. Remove it.")
    if not assets.has_tokenizer and not settings.gguf_type:
        notice_once(f"{source.label} has no tokenizer files, so the checkpoint will load but can't be evaluated.")
    plan = CheckpointPlan(
        layers=layers,
        floats={name: spec for name, spec in source.specs.items() if name not in quantized},
        ignored=source.ignored,
        blobs=assets.embedded(),
        source=source.location.identity | source.location.licence() | {"class": assets.class_name},
        settings=settings.metadata(),
    )
    if settings.for_:
        require_exportable(settings.for_, Contents.planned(plan), settings.target_bits is not None)
    return plan


def _skipped_weights(structure: "Structure", patterns: Collection[str]) -> set[str]:
    """Skipping either half of a tied pair skips both, and skipping an expert skips its whole stack."""
    owners = {name: site.weight for site in structure.sites.values() for name in (site.name, *site.tied)}
    owners |= {site.weight: site.weight for site in structure.sites.values() if site.expert is not None}
    skipped: set[str] = set()
    for pattern in patterns:
        matches = {owner for name, owner in owners.items() if fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            raise InputError(
                f"--skip {pattern!r} matches no quantizable layer. The nearest are {nearest(pattern, owners)}. "
                "A pattern must match the whole name, so use * for the rest."
            )
        skipped |= matches
    return skipped


def _refuse_large_floats(structure: "Structure", label: str) -> None:
    others = structure.unquantizable()
    total = sum(others.values()) + sum(site.n * site.k for site in structure.sites.values() if site.role == "linear")
    experts = [name for name in others if "expert" in name]
    if experts or sum(others.values()) > MAX_UNQUANTIZABLE_SHARE * total:
        kind = "experts in a layout of their own" if experts else "weights outside linear layers"
        raise InputError(
            f"{label} has {kind}, such as {max(experts or others, key=others.__getitem__)}, which woq can't "
            f"quantize: {sum(others.values()) / total:.0%} of its decoder would stay as floats. Use another model."
        )
