"""`woq export`, from its arguments to its result. Whatever would load wrongly is refused before anything is written."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from woqtool.base.errors import InputError
from woqtool.base.files import atomic_path, file_state, require_disk, size_of
from woqtool.base.option import one_of, require
from woqtool.base.owned import OwnedFiles
from woqtool.base.progress import notice
from woqtool.base.text import parse_json
from woqtool.engines.fit import verify_fit
from woqtool.formats.card import model_card
from woqtool.formats.fit import Fit
from woqtool.formats.table import FOLDERS, FORMATS
from woqtool.locations import model_files
from woqtool.pipeline.output import ready_option, require_writable
from woqtool.quant.floats import FLOAT_TYPES, to_float32
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import Checkpoint

DEFAULT_REPORT = Path("woq-report/report.json")
MAX_REPORT_BYTES = 256_000_000
MOST_ROUNDING = 0.01  # fp16 may move a layer's scales by this much, relative to their size.
# A runtime would load any such file as part of the model, so an export refuses a folder with one that it didn't write.
MODEL_FILES = (
    *model_files.SMALL_FILES,
    *model_files.ADAPTER_FILES,
    "*.safetensors",
    "*.index.json",
    "quant*_config.json",
)


@dataclass(frozen=True)
class ExportResult:
    path: Path
    format: str
    bytes: int
    exact: bool
    scale_rounding: float  # the most that a layer's scales moved, relative to their size
    notes: list[str]
    runtimes: list[str] = field(default_factory=list)  # the programs that load it


def export_checkpoint(
    path: str | Path, output: str | Path, format_name: str, dtype: str, report: str | Path | None, force: bool
) -> ExportResult:
    require("--format", format_name, one_of(FORMATS))
    require("--dtype", dtype, one_of(FLOAT_TYPES))
    is_folder = format_name in FOLDERS
    if not is_folder and dtype != "fp32":
        raise InputError("--dtype is for the formats that are folders. Leave it out.")
    checkpoint, target = Checkpoint(path), Path(output).expanduser()
    _check_output(target, checkpoint.path, is_folder, force)
    before = file_state(target)
    verify_fit(checkpoint)
    contents = checkpoint.contents
    fit = FORMATS[format_name](contents)
    if fit.problems:
        raise InputError(f"{path} can't be exported as {format_name}. {' '.join(fit.problems[:2])}")
    gate = _gate_results(checkpoint, report, is_folder)
    packing = FOLDERS[format_name](contents) if is_folder else None
    moved = _scale_rounding(checkpoint, fit)
    narrowed = dtype != "fp32" and len(packing.packed if packing else ()) < len(contents.layers)
    notes = list(fit.notes)
    if moved:
        notes.append(
            f"Scales are rounded to fp16, which moves a layer's by up to {100 * moved:.2g}%. "
            "Quantize with --scale-dtype fp16 to avoid that."
        )
    if narrowed:
        most = "0.4%" if dtype == "bf16" else "0.05%"
        notes.append(f"Layers that become floats are rounded to {dtype}, by up to {most}. In fp32 they are exact.")
    if gate and gate["verdict"] != "passed":
        notes.append(
            f"Warning: this checkpoint did not pass the gate {gate['recipe']}: {gate['verdict']}. See its report."
        )
    for note in notes:
        notice(note)
    require_disk(target, fit.bytes, f"Writing {target}", "choose another disk with -o")

    if is_folder:
        from woqtool.formats.folder import ModelFolder

        with _export_in(target).writing(may_replace=force) as staged:
            ModelFolder(checkpoint, packing, dtype).write(staged)
            (staged / model_files.CARD).write_text(model_card(checkpoint, format_name, notes, gate), encoding="utf-8")
            size = size_of(staged)
    else:
        from woqtool.formats.gguf.export import write_gguf

        with atomic_path(target.resolve(), lambda: file_state(target) == before) as partial:
            write_gguf(checkpoint, partial)
        size = size_of(target)
    return ExportResult(target, format_name, size, not moved and not narrowed, moved, notes, fit.runtimes)


def _export_in(folder: Path) -> OwnedFiles:
    return OwnedFiles(folder, "export", f"use {ready_option(Path('export'))}")


def _check_output(target: Path, checkpoint: Path, is_folder: bool, force: bool) -> None:
    other = ready_option(Path("export" if is_folder else "model.gguf"))
    if checkpoint.resolve().is_relative_to(target.resolve()) or (target.exists() and target.samefile(checkpoint)):
        raise InputError(f"{target} is the checkpoint, or holds it. Use {other}")
    if target.resolve().is_relative_to(model_files.hub_cache().resolve()):
        raise InputError(f"{target} is in the Hub's cache. Use {other}")
    if target.exists() and not (target.is_dir() if is_folder else target.is_file()):
        raise InputError(f"{target} exists, and this format is a {'folder' if is_folder else 'file'}. Use {other}")
    if not is_folder:
        if target.exists() and target.stat().st_size and np.fromfile(target, "S4", 1).tolist() != [b"GGUF"]:
            raise InputError(f"{target} is not a GGUF file, and is never replaced. Use {other}")
        require_writable(target, force)
        return
    present = [file.relative_to(target).as_posix() for file in (*target.glob("*"), *target.glob("additional_*/*"))]
    loaded = [name for name in model_files.matching(present, MODEL_FILES) if not name.startswith(".")]
    _export_in(target).require_free([model_files.CARD, *loaded])
    if not force and _export_in(target).unchanged():
        raise InputError(f"{target} holds an earlier export. Pass --force to replace it, or use {ready_option(target)}")


def _scale_rounding(checkpoint: Checkpoint, fit: Fit) -> float:
    """Returns the most that fp16 moves any layer's scales. It holds bf16 scales exactly, unless they are tiny."""
    worst = 0.0
    for layer in (layer for layer in fit.fp16_scales if layer.grid.scale_dtype != "fp16"):
        scales = to_float32(checkpoint.read(layer.name + fmt.SCALE)).astype(np.float64)
        with np.errstate(over="ignore"):
            moved = math.sqrt(np.square(scales.astype(np.float16) - scales).sum() / (np.square(scales).sum() or 1))
        if not moved <= MOST_ROUNDING:
            raise InputError(
                f"The scales of {layer.name} are out of fp16's range, which this format needs. "
                "Use --format compressed-tensors, or quantize with --skip for that layer."
            )
        worst = max(worst, moved)
    return worst


def _gate_results(checkpoint: Checkpoint, report: str | Path | None, has_card: bool) -> dict[str, Any] | None:
    """Returns the report's variant that scored these very weights, or the worst one if several did."""
    path = DEFAULT_REPORT if report is None else Path(report).expanduser()
    path = path / DEFAULT_REPORT.name if path.is_dir() else path
    if report is None and not path.is_file():
        return None
    if path.stat().st_size > MAX_REPORT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_REPORT_BYTES:,} bytes. Give a report of `woq run`.")
    found = parse_json(path.read_bytes(), str(path))
    try:
        scored = [v for v in found["variants"] if v.get("checkpoint") == checkpoint.digest]
        extras = {"recipe": found["recipe"], "baseline": found["baseline"]["results"], "passages": found["passages"]}
        scored = [{"verdict": variant["status"]} | variant for variant in scored]  # Older reports have only a status.
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a report of `woq run`. Give its report.json with --report.") from error
    if scored:
        worst = min(scored, key=lambda variant: (variant["verdict"] == "passed", variant["verdict"] != "failed"))
        return worst | extras
    if report is not None:
        raise InputError(f"No variant in {path} is {checkpoint.path}. Run a recipe with it as a `checkpoint`.")
    if has_card:
        notice(f"No variant in {path} is {checkpoint.path}, so the model card has no gate results.")
    return None
