"""A variant's `ship`: the very GGUF that passed, in a folder with its model card and a Modelfile for Ollama."""

import re
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path

from woqtool.checkpoint.format import source_name
from woqtool.errors import InputError
from woqtool.evaluation.targets.float_model import FloatTarget
from woqtool.evaluation.targets.quantized import Quantized
from woqtool.files import atomic_path, require_disk
from woqtool.formats.card import MARK, gguf_card
from woqtool.gate.recipe import FILE_BYTES, Recipe, Variant
from woqtool.gate.report import RunReport, VariantReport
from woqtool.models.model_files import CARD
from woqtool.pipeline.output import require_writable

MODELFILE = "Modelfile"


def require_shippable(recipe: Recipe, variant: Variant) -> None:
    assert variant.ship is not None
    if not any(rule.variant == variant.name and rule.metric != FILE_BYTES for rule in recipe.rules):
        raise InputError(f"{variant.name} has `ship`, and no gate holds its accuracy. Add one.")
    if not _may_replace(variant.ship):
        raise InputError(f"{variant.ship} holds files that woq didn't ship, and is never replaced. Change `ship`.")
    places = [Path.cwd(), *([Path(variant.given.label).resolve()] if variant.given else [])]
    if any(place.is_relative_to(variant.ship.resolve()) for place in places):
        raise InputError(f"`ship` replaces its folder whole, and {variant.ship} is in use. Name another.")
    require_writable(variant.ship, may_replace=True)


def ship(
    recipe: Recipe,
    variant: Variant,
    target: Quantized,
    model: FloatTarget | None,
    run: RunReport,
    report: VariantReport,
) -> None:
    assert variant.ship is not None and model is not None
    source = model.files.identity | model.files.licence()
    stem = re.sub(r"[^A-Za-z0-9.]+", "-", source_name(source).rpartition("/")[2]).strip("-.")[:60] or "model"
    parts = list(target.shipment()[0].values())
    endings = [f"-{n:05}-of-{len(parts):05}" for n in range(1, len(parts) + 1)] if parts[1:] else [""]
    names = [f"{stem}{ending}.gguf" for ending in endings]
    gate = asdict(report) | {"verdict": report.verdict, "recipe": recipe.path.name}
    gate |= {"baseline": run.baseline["results"], "passages": run.passages}
    require_disk(variant.ship, report.file_bytes or 0, f"Writing {variant.ship}", "change `ship`")
    with atomic_path(variant.ship.resolve(), partial(_may_replace, variant.ship)) as folder:
        folder.mkdir()
        for part, name in zip(parts, names, strict=True):
            shutil.copyfile(part, folder / name)
        target.require_unchanged()
        (folder / CARD).write_text(gguf_card(source, target.settings, names[0], gate), encoding="utf-8")
        (folder / MODELFILE).write_text(f"FROM ./{names[0]}\n", encoding="utf-8")
    report.shipped = str(variant.ship / names[0])


def _may_replace(folder: Path) -> bool:
    """If it is empty, or has only what an earlier run shipped."""
    if not folder.is_dir():
        return not folder.exists()
    names = {path.name for path in folder.iterdir()}
    if not names >= {CARD, MODELFILE}:
        return not names
    card, first = (folder / CARD).read_bytes(), (folder / MODELFILE).read_text("utf-8", "replace")
    shipped = re.fullmatch(r"FROM \./(\S+?)(-00001-of-\d{5})?\.gguf\n", first)
    own = re.compile(rf"{re.escape(shipped[1])}(-\d{{5}}-of-\d{{5}})?\.gguf") if shipped else None
    return MARK.encode() in card and own is not None and all(map(own.fullmatch, names - {CARD, MODELFILE}))
