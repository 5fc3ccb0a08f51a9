"""`woq import`: another program's quantized model as a checkpoint, with the same values."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.summary import summarize
from woqtool.checkpoint.writer import CheckpointWriter, Manifest
from woqtool.errors import InputError
from woqtool.files import atomic_write, require_disk
from woqtool.formats.gptq import CONVENTIONS
from woqtool.models.locate import locate
from woqtool.option import one_of, require
from woqtool.pipeline.output import checkpoint_path
from woqtool.pipeline.quantize import QuantizeResult
from woqtool.progress import notice, progress
from woqtool.quant.floats import FLOAT_NAMES, to_float32

if TYPE_CHECKING:
    from woqtool.formats.foreign import ForeignModel


def import_model(
    model: str | Path, output: str | Path, revision: str | None, gptq_format: str | None, force: bool
) -> QuantizeResult:
    require("--gptq-format", gptq_format or CONVENTIONS[0], one_of(CONVENTIONS))
    path = checkpoint_path(output, [Path(model).expanduser()], force)
    location = locate(model, revision)

    from woqtool.formats.foreign import ForeignModel

    started = time.perf_counter()
    foreign = ForeignModel(location, gptq_format)
    if path.exists() and any(path.samefile(location.path(name)) for name in foreign.weight_files.sizes):
        raise InputError(f"{path} is one of the model's own files. Choose another path with -o.")
    plan = _plan(foreign)
    require_disk(path, plan.file_bytes, f"Writing {path}", "choose another disk with -o")
    with atomic_write(path, force) as file, progress("Importing", len(plan.layers) + len(plan.floats)) as advance:
        writer = CheckpointWriter(file, plan)
        for layer in plan.layers:
            writer.append_weight(layer.name, foreign.weight(foreign.structure.sites[layer.name]))
            advance(1)
        for name in plan.floats:
            for rows in foreign.chunks(name):
                writer.append(name, rows)
            advance(1)
        writer.finish(None)
        location.require_unchanged()
    seconds, size = time.perf_counter() - started, sum(foreign.weight_files.sizes.values())
    details: dict[str, Any] = summarize(plan.layers, plan.floats, plan.ignored, plan.file_bytes) | {
        "path": str(path),
        "format_version": plan.format_version,
        "source": plan.source,
        "settings": plan.settings,
        "seconds": seconds,
    }
    return QuantizeResult(path, plan.file_bytes, size, details["bits_per_weight"], seconds, details)


def _plan(foreign: "ForeignModel") -> Manifest:
    """Reads every packed weight once: only its values tell whether it is symmetric, or permuted."""
    sites, layers = foreign.packed_sites(), []
    off_centre: Counter[int] = Counter()
    with progress(f"Checking {foreign.label}", len(sites)) as advance:
        for site in sites:
            weight = foreign.weight(site)
            layers.append(
                fmt.Layer(site.name, site.n, site.k, weight.scheme, fmt.IMPORTED, site.role, weight.order is not None)
            )
            if weight.zeros is not None and weight.zeros.min() == weight.zeros.max():
                off_centre[int(weight.zeros.max()) - 2 ** (weight.scheme.bits - 1)] += 1
            advance(1)
    if foreign.format in CONVENTIONS and len(sites) in (off_centre[1], off_centre[-1]):
        other = next(name for name in CONVENTIONS if name != foreign.format)
        notice(f"Every zero point is one off the middle, so {foreign.format} looks wrong. Try --gptq-format {other}.")
    packed = {site.weight for site in sites}
    floats = {name: spec for name, spec in foreign.specs.items() if name not in packed}
    for name in [name for name in foreign.ignored if name.endswith(".bias") and foreign.packs(name)]:
        # GPTQ's writers give every layer a bias, whether the model has one or not.
        if floats.pop(name).dtype not in FLOAT_NAMES or to_float32(foreign.read(name)).any():
            raise InputError(f"{foreign.label} has {name}, for which its config has no place. Fix its config.json.")
    for name in [name for name in foreign.ignored if name.endswith(".scales")]:  # AutoAWQ's, after an activation
        if floats.pop(name).dtype not in FLOAT_NAMES or (to_float32(foreign.read(name)) != 1).any():
            raise InputError(f"{foreign.label} scales activations by {name}, which woq can't do. Use the float model.")
    named = foreign.location.identity
    source = {"imported": named.get("hub_id") or named["folder"], "class": foreign.assets.model_class.__name__}
    source |= {"commit": named["commit"]} if "commit" in named else {}
    ignored = [name for name in foreign.ignored if name in floats]
    return Manifest(
        layers, floats, ignored, foreign.assets.embedded(), source, {"method": fmt.IMPORTED, "format": foreign.format}
    )
