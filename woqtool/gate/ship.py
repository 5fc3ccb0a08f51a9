"""Writes a `ship` folder: the very GGUFs that passed, their model card and checksums, and Modelfiles for Ollama."""

import hashlib
import os
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import xxhash

from woqtool.base.errors import InputError, MachineError, Unsupported, WoqError
from woqtool.base.files import file_digest, require_disk
from woqtool.base.owned import OwnedFiles, Owner
from woqtool.base.progress import progress
from woqtool.base.text import without_locations
from woqtool.families.decoder import interpret
from woqtool.families.specs import AttentionSpec
from woqtool.families.table import FAMILIES
from woqtool.formats.gguf.card import PLOT, SUMS, Card, ShippedFile, score_of
from woqtool.gate.recipe import FILE_BYTES, Recipe, Shipment, Variant
from woqtool.gate.report import REFERENCE, RunReport, VariantReport
from woqtool.gate.reports.plots import size_against_kl
from woqtool.gate.results import Results
from woqtool.locations.model_files import CARD, hub_cache
from woqtool.pipeline.output import file_stem, mtp_name
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.format import source_name
from woqtool.storage.gguf.config import config_of
from woqtool.targets.float_model import FloatTarget
from woqtool.tokenization.chat import render_chat

if TYPE_CHECKING:  # The gguf package is slow to import.
    from woqtool.targets.gguf import GgufTarget

MODELFILE = "Modelfile"
CARD_CONTEXT = 8192  # The card gives the memory for this context, or for the model's own if that is shorter.
PLACEHOLDERS = ({"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"})


def require_shippable(recipe: Recipe, shipment: Shipment) -> None:
    for variant in shipment.variants:
        if not any(rule.variant == variant.name and rule.metric != FILE_BYTES for rule in recipe.rules):
            raise InputError(f"{variant.name} is to ship, and no gate holds its accuracy. Add one.")
    if shipment.folder.resolve().is_relative_to(hub_cache().resolve()):
        raise InputError(f"{shipment.folder} is in the Hub's cache. Change `ship`.")
    _owned_files(recipe, shipment).require_free([CARD, SUMS, PLOT if shipment.is_ladder else MODELFILE])


def require_free_names(recipe: Recipe, shipment: Shipment, model: FloatTarget | None) -> None:
    """Raises if another file has a GGUF's name. Those names are known only once the float model has been found."""
    if model is None:
        raise InputError("`ship` needs the float model. Name that with `model`.")
    labels, names = Counter[str](), []
    for variant in shipment.variants:
        with suppress(MachineError):  # A failed download is reported later, as that variant's error.
            labels[_label(variant)] += 1
            names += [*_file_names(shipment, variant, model), _modelfile_name(shipment, variant)]
            names.append(mtp_name(f"{_stem(shipment, variant, model)}.gguf"))
    if twice := next((label for label, count in labels.items() if count > 1), None):
        raise InputError(f"Two variants would ship as {twice}. Drop one, or give each its own `ship` folder.")
    _owned_files(recipe, shipment).require_free(names)


def ship(results: Results, shipment: Shipment, run: RunReport) -> None:
    model, reports = results.model, {report.name: report for report in run.variants}
    assert model is not None
    variants = sorted(shipment.variants, key=lambda variant: reports[variant.name].file_bytes or 0)
    size = sum(reports[variant.name].file_bytes or 0 for variant in variants)
    require_disk(shipment.folder, size, f"Writing {shipment.folder}", "change `ship`")
    files = []
    with _owned_files(results.recipe, shipment).writing() as folder:
        with progress(f"Writing {shipment.folder}", size) as advance:
            for variant in variants:
                with results.open(variant.weights) as opened:
                    target = cast("GgufTarget", opened)  # A recipe ships only what runs on llama.cpp.
                    files.append(_copy(shipment, variant, target, model, folder, _gate(run, reports[variant.name])))
                    prompt, kv_cache = _prompt_format(target, variant), _kv_cache(target)
                    lacks_mtp = _lacks_mtp(target)
                advance(target.file.file_bytes)
        mtp = _write_mtp(shipment, variants[0], model, folder) if lacks_mtp else {}
        licence = shipment.licence or files[0].settings.get("license")
        source = model.files.identity | model.files.licence()
        others = [x for x in run.variants if x.status == REFERENCE and x.file_bytes and shipment.is_ladder]
        references = [_gate(run, report) for report in sorted(others, key=lambda report: report.file_bytes or 0)]
        _write_card(Card(source, files, references, shipment.name, licence, prompt, kv_cache, mtp), folder)
    for variant, file in zip(variants, files, strict=True):
        reports[variant.name].shipped = str(shipment.folder / file.name)


def _gate(run: RunReport, report: VariantReport) -> dict[str, Any]:
    facts = {"verdict": report.verdict, "recipe": run.recipe, "baseline": run.baseline["results"]}
    return asdict(report) | facts | {"passages": run.passages}


def _copy(
    shipment: Shipment, variant: Variant, target: "GgufTarget", model: FloatTarget, folder: Path, gate: dict[str, Any]
) -> ShippedFile:
    names, sums = _file_names(shipment, variant, model), {}
    for part, name in zip(target.file.paths().values(), names, strict=True):
        sums[name] = file_digest(shutil.copyfile(part, folder / name), hashlib.sha256)
    target.require_unchanged()
    for_ollama, modelfile = target.modelfile(names, model, variant.options), _modelfile_name(shipment, variant)
    (folder / modelfile).write_bytes(for_ollama.text.encode())
    return ShippedFile(_label(variant), sums, modelfile, target.settings, gate, for_ollama.differences)


def _lacks_mtp(target: "GgufTarget") -> bool:
    """Whether llama.cpp could run a block for multi-token prediction that the file doesn't have."""
    file = target.file
    has_mtp = any(x.gguf and x.gguf.has_mtp and x.gguf.name == file.architecture for x in FAMILIES.values())
    return has_mtp and not file.key(f"{file.architecture}.nextn_predict_layers", int)


def _write_mtp(shipment: Shipment, variant: Variant, model: FloatTarget, folder: Path) -> dict[str, str]:
    """Writes the source's block for multi-token prediction, if it has one. Returns the file's SHA-256, by its name."""
    from woqtool.pipeline.gguf_plan import plan_mtp  # torch is slow to import.
    from woqtool.pipeline.write import write_files

    labels = {"model_name": shipment.name, "license": shipment.licence}
    if (file := plan_mtp(model.model, labels, folder / f"{_stem(shipment, variant, model)}.gguf")) is None:
        return {}
    write_files(model.model, [file], RuntimeOptions().resolve())
    return {file.output.name: file_digest(file.output, hashlib.sha256)}


def _write_card(card: Card, folder: Path) -> None:
    (folder / CARD).write_bytes(card.text().encode())
    (folder / SUMS).write_bytes(card.sums().encode())
    if card.has_plot:
        metric = card.kl_metrics[0]
        ours = [(x.gate["file_bytes"] / 1e6, score_of(x.gate, metric), x.label) for x in card.files]
        theirs = [(x["file_bytes"] / 1e6, score_of(x, metric), without_locations(x["name"])) for x in card.references]
        (folder / PLOT).write_bytes(size_against_kl(metric, ours, theirs).encode())


def _prompt_format(target: "GgufTarget", variant: Variant) -> str | None:
    tokenizer = target.tokenizer(variant.options)
    for messages in (PLACEHOLDERS, PLACEHOLDERS[1:]) if tokenizer.chat_template else ():
        with suppress(WoqError):  # Some templates refuse a system message.
            return render_chat(tokenizer, messages, add_generation_prompt=True)
    return None


def _kv_cache(target: "GgufTarget") -> tuple[int, int] | None:
    """Returns a context and the bytes of its 16-bit keys and values, or None for an unknown architecture."""
    try:
        config = interpret(config_of(target.file))
    except Unsupported:
        return None
    context = min(CARD_CONTEXT, config.context)
    own = [x.mixer for x in config.layers if isinstance(x.mixer, AttentionSpec) and x.mixer.shared_layer is None]
    return context, sum(4 * x.kv_heads * x.head_size * min(x.window or context, context) for x in own)


def _label(variant: Variant) -> str:
    """Returns the type by which llama-server and Ollama find the variant's file among others."""
    if variant.quantize:
        return variant.quantize.size_label
    return cast("GgufTarget", variant.given).file.details()["file_type"] or file_stem(variant.name)


def _stem(shipment: Shipment, variant: Variant, model: FloatTarget) -> str:
    return file_stem(
        shipment.name or (variant.quantize and variant.quantize.model_name) or source_name(model.files.identity)
    )


def _file_names(shipment: Shipment, variant: Variant, model: FloatTarget) -> list[str]:
    stem = _stem(shipment, variant, model) + (f"-{_label(variant)}" if shipment.is_ladder else "")
    parts = len(cast("GgufTarget", variant.given).file.sizes) if variant.given else 1
    endings = [f"-{number:05}-of-{parts:05}" for number in range(1, parts + 1)] if parts > 1 else [""]
    return [f"{stem}{ending}.gguf" for ending in endings]


def _modelfile_name(shipment: Shipment, variant: Variant) -> str:
    return f"{MODELFILE}.{_label(variant)}" if shipment.is_ladder else MODELFILE


def _owned_files(recipe: Recipe, shipment: Shipment) -> OwnedFiles:
    """Returns the `ship` folder's files. Their owner is a hash of the recipe's path from the folder and of the model's
    name in the recipe. Both are the same in another checkout, and are hashed because the record is uploaded too."""
    place = os.path.relpath(recipe.path.parent.resolve() / recipe.path.name, shipment.folder.resolve())
    given = shipment.variants[0].given
    model = recipe.model_as_written or Path(given.label if given else "").name
    names = [Path(name).as_posix() for name in (place, model, recipe.adapter_as_written) if name]
    label = f"another recipe or model ({recipe.path.name}, {Path(names[-1]).name})"
    owner = Owner(xxhash.xxh3_64_hexdigest(repr(names).encode()), label)
    return OwnedFiles(shipment.folder, "ship", "change `ship`", owner)
