"""Turns another program's quantized model into a checkpoint with the same values."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.base.files import atomic_write
from woqtool.base.progress import notice, progress
from woqtool.formats.foreign import ForeignModel
from woqtool.formats.gptq import CONVENTIONS
from woqtool.quant.floats import FLOAT_NAMES, to_float32
from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.plan import CheckpointPlan


def write_import(foreign: ForeignModel, plan: CheckpointPlan, path: Path, force: bool) -> None:
    with atomic_write(path, force) as file:
        plan.write(file, _ForeignValues(foreign), "Importing")
        foreign.location.require_unchanged()


class _ForeignValues:
    def __init__(self, foreign: ForeignModel) -> None:
        self._foreign = foreign

    def floats(self, name: str) -> Iterator[NDArray[Any]]:
        return self._foreign.chunks(name)

    def quantized(self, layer: fmt.PackedLayer, rows: object = None) -> list[QuantizedWeight]:
        return [self._foreign.weight(self._foreign.structure.sites[layer.name])]

    def fingerprint(self) -> None:
        """Returns None, since the float model is unknown."""


def plan_import(foreign: ForeignModel) -> CheckpointPlan:
    """Reads every packed weight once: only its values show whether it is symmetric, or permuted."""
    sites, layers = foreign.packed_sites(), {}
    off_centre: Counter[int] = Counter()
    with progress(f"Checking {foreign.label}", len(sites)) as advance:
        for site in sites:
            weight = foreign.weight(site)
            permuted = weight.order is not None
            layers[site.name] = fmt.PackedLayer(
                site.name, site.n, site.k, weight.grid, fmt.IMPORTED, site.role, permuted
            )
            if weight.zeros is not None and weight.zeros.min() == weight.zeros.max():
                off_centre[int(weight.zeros.max()) - 2 ** (weight.grid.bits - 1)] += 1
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
    for name in [name for name in foreign.ignored if name.endswith(".scales")]:  # AutoAWQ's activation scales
        if floats.pop(name).dtype not in FLOAT_NAMES or (to_float32(foreign.read(name)) != 1).any():
            raise InputError(f"{foreign.label} scales activations by {name}, which woq can't do. Use the float model.")
    named = foreign.location.identity
    source = {"imported": named.get("hub_id") or named["folder"], "class": foreign.assets.model_class.__name__}
    source |= {"commit": named["commit"]} if "commit" in named else {}
    ignored = [name for name in foreign.ignored if name in floats]
    settings, blobs = {"method": fmt.IMPORTED, "format": foreign.format}, foreign.assets.embedded()
    return CheckpointPlan(layers=layers, floats=floats, ignored=ignored, blobs=blobs, source=source, settings=settings)
