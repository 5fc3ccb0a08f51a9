"""Writes a variant's `ship` folder: the very GGUF that passed, its model card, and a Modelfile for Ollama."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, cast

import xxhash

from woqtool.base.errors import InputError, MachineError
from woqtool.base.files import require_disk
from woqtool.base.owned import OwnedFiles, Owner
from woqtool.formats.card import gguf_card
from woqtool.gate.recipe import FILE_BYTES, Recipe, Variant
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.results import Results
from woqtool.locations.model_files import CARD, hub_cache
from woqtool.storage.checkpoint.format import source_name
from woqtool.targets.float_model import FloatTarget

if TYPE_CHECKING:  # The gguf package is slow to import.
    from woqtool.targets.gguf import GgufTarget

MODELFILE = "Modelfile"


def require_shippable(recipe: Recipe, variant: Variant) -> None:
    assert variant.ship is not None
    if not any(rule.variant == variant.name and rule.metric != FILE_BYTES for rule in recipe.rules):
        raise InputError(f"{variant.name} has `ship`, and no gate holds its accuracy. Add one.")
    if variant.ship.resolve().is_relative_to(hub_cache().resolve()):
        raise InputError(f"{variant.ship} is in the Hub's cache. Change `ship`.")
    _owned_files(recipe, variant).require_free([CARD, MODELFILE])


def require_free_name(recipe: Recipe, variant: Variant, model: FloatTarget | None) -> None:
    """Raises if another file has the GGUF's name. That name is known only once the float model has been found."""
    if model is None:
        raise InputError(f"{variant.name} has `ship`, which needs its float model. Name that with `model`.")
    parts = 1
    with suppress(MachineError):  # A failed download is reported later, as that variant's error.
        parts = len(cast("GgufTarget", variant.given).file.sizes) if variant.given else 1
    _owned_files(recipe, variant).require_free(_file_names(model, parts))


def ship(results: Results, variant: Variant, run: RunReport, report: VariantReport) -> None:
    model = results.model
    assert variant.ship is not None and model is not None
    source = model.files.identity | model.files.licence()
    gate = asdict(report) | {"verdict": report.verdict, "recipe": run.recipe}
    gate |= {"baseline": run.baseline["results"], "passages": run.passages}
    with results.open(variant.weights) as opened:
        target = cast("GgufTarget", opened)  # A recipe allows `ship` only on llama.cpp.
        parts = target.file.paths().values()
        names = _file_names(model, len(parts))
        require_disk(variant.ship, report.file_bytes or 0, f"Writing {variant.ship}", "change `ship`")
        for_ollama = target.modelfile(names, model, variant.options)
        card = gguf_card(source, target.settings, names[0], gate, for_ollama.differences)
        with _owned_files(results.recipe, variant).writing() as folder:
            for part, name in zip(parts, names, strict=True):
                shutil.copyfile(part, folder / name)
            target.require_unchanged()
            (folder / CARD).write_bytes(card.encode())
            (folder / MODELFILE).write_bytes(for_ollama.text.encode())
    report.shipped = str(variant.ship / names[0])


def _file_names(model: FloatTarget, parts: int) -> list[str]:
    name = source_name(model.files.identity).rpartition("/")[2]
    stem = re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[:60] or "model"
    endings = [f"-{number:05}-of-{parts:05}" for number in range(1, parts + 1)] if parts > 1 else [""]
    return [f"{stem}{ending}.gguf" for ending in endings]


def _owned_files(recipe: Recipe, variant: Variant) -> OwnedFiles:
    """Returns the `ship` folder's files. Their owner is a hash of the recipe's path from the folder and of the model's
    name in the recipe. Both are the same in another checkout, and are hashed because the record is uploaded too."""
    assert variant.ship is not None
    place = os.path.relpath(recipe.path.parent.resolve() / recipe.path.name, variant.ship.resolve())
    model = recipe.model_as_written or Path(variant.given.label if variant.given else "").name
    names = [Path(name).as_posix() for name in (place, model, recipe.adapter_as_written) if name]
    label = f"another recipe or model ({recipe.path.name}, {Path(names[-1]).name})"
    owner = Owner(xxhash.xxh3_64_hexdigest(repr(names).encode()), label)
    return OwnedFiles(variant.ship, "ship", "change `ship`", owner)
