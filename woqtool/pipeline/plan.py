"""Decides what becomes of every tensor, from headers alone."""

import fnmatch
from collections.abc import Collection

from woqtool.base.errors import InputError, nearest
from woqtool.base.progress import notice_once
from woqtool.pipeline.presets import require_exportable
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.sizing import require_reachable, widest_within
from woqtool.pipeline.write import source_record
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.sources.structure import Structure
from woqtool.storage.checkpoint.format import PackedLayer
from woqtool.storage.checkpoint.plan import CheckpointPlan
from woqtool.storage.plan import Plan

# The largest share of a decoder's weights that may lie outside linears. Hybrid models' convolutions and state matrices
# stay far below it.
MAX_UNQUANTIZABLE_SHARE = 0.2


def make_plan(source: SourceModel, settings: QuantizeSettings) -> Plan:
    """Plans a checkpoint or a GGUF. With a size to fill, the grids are provisional until `sizing.fitted` has run."""
    if settings.needs_text:
        source.assets.note_fp32()
    if settings.gguf_type:
        from woqtool.pipeline.gguf_plan import plan_gguf  # The gguf package is slow to import.

        plan: Plan = plan_gguf(source, _sites_to_quantize(source, settings), settings)
    else:
        plan = plan_checkpoint(source, settings)
    if plan.target_bytes is not None:
        require_reachable(plan, settings)
    return plan


def plan_checkpoint(source: SourceModel, settings: QuantizeSettings) -> CheckpointPlan:
    sites = _sites_to_quantize(source, settings)
    layers = [
        PackedLayer(x.name, x.n, x.k, settings.scheme_for(x.role, x.k), settings.method_for(x.role), x.role)
        for x in sites
    ]
    if settings.target_bits is not None:  # These widths hold until the layers are measured.
        layers = widest_within(layers, settings.target_bits)
    reserved = {name for layer in layers for name in layer.tensors()}
    if clashes := [name for name in source.ignored if name in reserved or name.startswith("woq.")]:
        raise InputError(f"{source.label} has a tensor named {clashes[0]}, a name that woq needs. Remove it.")
    if not source.assets.has_tokenizer:
        notice_once(f"{source.label} has no tokenizer files, so the checkpoint will load but can't be evaluated.")
    quantized = {site.weight for site in sites}
    plan = CheckpointPlan(
        layers={layer.name: layer for layer in layers},
        floats={name: spec for name, spec in source.specs.items() if name not in quantized},
        ignored=source.ignored,
        blobs=source.assets.embedded(),
        source=source_record(source),
        settings=settings.metadata(),
        target_bytes=settings.target_size,
    )
    if settings.for_:
        require_exportable(settings.for_, plan.contents, settings.target_bits is not None)
    return plan


def _sites_to_quantize(source: SourceModel, settings: QuantizeSettings) -> list[Site]:
    structure = source.structure
    _refuse_large_floats(structure, source.label)
    skipped = _skipped_weights(structure, settings.skip)
    sites = [
        site
        for site in structure.sites.values()
        if site.weight not in skipped
        and site.name not in structure.routers
        and (site.role == "linear" or settings.head_bits != "none")
    ]
    if not sites:
        raise InputError("--skip leaves nothing to quantize. Narrow its patterns.")
    return sites


def _skipped_weights(structure: Structure, patterns: Collection[str]) -> set[str]:
    """Returns the weights that --skip matches. Half of a tied pair skips both, and an expert skips its whole stack."""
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


def _refuse_large_floats(structure: Structure, label: str) -> None:
    others = structure.unquantizable()
    total = sum(others.values()) + sum(site.n * site.k for site in structure.sites.values() if site.role == "linear")
    experts = [name for name in others if "expert" in name]
    if experts or sum(others.values()) > MAX_UNQUANTIZABLE_SHARE * total:
        kind = "experts in a layout of their own" if experts else "weights outside linear layers"
        raise InputError(
            f"{label} has {kind}, such as {max(experts or others, key=others.__getitem__)}, which woq can't "
            f"quantize: {sum(others.values()) / total:.0%} of its decoder would stay as floats. Use another model."
        )
