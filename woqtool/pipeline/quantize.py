"""`woq quantize` and `woq import`, from their arguments to a file. The quick checks come before the slow imports."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.files import require_disk
from woqtool.base.option import flag_of, one_of, require
from woqtool.base.progress import notice, notice_once
from woqtool.calibration.text import calibration_file
from woqtool.formats.gptq import CONVENTIONS
from woqtool.formats.table import assess_all
from woqtool.locations.locate import locate
from woqtool.locations.model_files import CONFIG
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.output import checkpoint_path, file_stem, ladder_folder, ready_option, require_not_input
from woqtool.pipeline.plan import make_plan
from woqtool.pipeline.settings import LABELS, QuantizeSettings, listed_types
from woqtool.pipeline.sizing import fitted, reachable
from woqtool.pipeline.write import PlannedFile, write_files
from woqtool.runtime.options import Runtime, RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import DEFAULT_PATH
from woqtool.storage.plan import Plan


@dataclass(frozen=True)
class QuantizeResult:
    path: Path
    file_bytes: int
    source_bytes: int
    bits_per_weight: float | None  # the mean over the block linears, with their scales and zero points
    seconds: float  # without the time that imports took
    details: dict[str, Any]  # what `woq quantize --json` prints
    files: tuple[
        "QuantizeResult", ...
    ] = ()  # If `path` is a folder of GGUFs, these are its files, and the size is their sum.


def quantize_model(
    model: str | Path,
    output: str | Path,
    given: Mapping[str, Any],
    options: RuntimeOptions,
    *,
    revision: str | None = None,
    adapter: str | Path | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> QuantizeResult:
    """`given` are the options of QuantizeSettings. A list for `gguf_type` makes a file for each item."""
    ladder, runtime = QuantizeSettings.ladder_of(given), options.resolve()
    inputs = [Path(name).expanduser() for name in (model, adapter) if name is not None]
    stem = file_stem(ladder[0].model_name or _name_of(adapter or model))
    folder = ladder_folder(output, stem, bool(ladder[0].gguf_type), bool(listed_types(given)))
    outputs = [folder / f"{stem}-{x.size_label}.gguf" if folder else _output_for(output, x) for x in ladder]
    paths = [checkpoint_path(path, inputs, force or dry_run, ladder[0].format) for path in outputs]
    _check_text(ladder, paths)
    location = locate(model, revision, adapter)
    location.all_files()  # This reports a missing file before the slow imports.
    for path in (
        paths if location.has_adapter else ()
    ):  # The base model may be known only now, from the adapter's config.
        require_not_input(path, [location.path(CONFIG).parent])

    source = SourceModel(location)
    started = time.perf_counter()
    files = [PlannedFile(x, make_plan(source, x), path) for x, path in zip(ladder, paths, strict=True)]
    companions = _companions(source, ladder[0], folder / f"{stem}.gguf" if folder else paths[0])
    for companion in companions:
        checkpoint_path(companion.output, inputs, force or dry_run, companion.plan.format)
        notice(f"The block for multi-token prediction gets a file of its own, {companion.output}.")
    plans = list(map(_provisional_plan, files)) if dry_run else make_files(source, files + companions, runtime, force)
    seconds, plans = time.perf_counter() - started, plans[: len(files)]  # A companion has no result of its own.
    results = [
        _result(source, replace(file, plan=plan), dry_run, seconds) for file, plan in zip(files, plans, strict=True)
    ]
    if folder is None:
        return results[0]
    size = sum(result.file_bytes for result in results)
    details = {"path": str(folder), "dry_run": dry_run, "file_bytes": size, "seconds": seconds}
    details["files"] = [result.details for result in results]
    return QuantizeResult(folder, size, source.nbytes, None, seconds, details, tuple(results))


def make_files(
    source: SourceModel, files: Sequence[PlannedFile], runtime: Runtime, force: bool, effort: Effort | None = None
) -> list[Plan]:
    """Writes the files, and returns their final plans. Without an `effort`, the free memory decides the effort."""
    if any(file.settings.needs_text for file in files):
        from woqtool.pipeline.calibrate import write_calibrated  # torch is slow to import.

        return write_calibrated(source, files, runtime, force, effort)
    write_files(source, files, runtime, force)
    return [file.plan for file in files]


def _companions(source: SourceModel, settings: QuantizeSettings, beside: Path) -> list[PlannedFile]:
    if not settings.gguf_type:
        return []
    from woqtool.pipeline.gguf_plan import plan_mtp  # The gguf package is slow to import.

    file = plan_mtp(source, {key: getattr(settings, key) for key in LABELS}, beside)
    return [file] if file else []


def _name_of(model: str | Path) -> str:
    return Path(model).expanduser().resolve().name


def _provisional_plan(file: PlannedFile) -> Plan:
    if file.settings.target_bits is not None:
        notice("--target-bits measures the layers in the real run. This plan has the widest single width that fits.")
    elif file.settings.is_sized:
        notice_once("The real run measures the layers. This plan takes them all to matter alike.")
        return fitted(file.plan, file.settings, {})
    return file.plan


def _result(source: SourceModel, file: PlannedFile, dry_run: bool, seconds: float) -> QuantizeResult:
    plan = file.plan
    details: dict[str, Any] = plan.summary() | {
        "path": str(file.output),
        "dry_run": dry_run,
        "source_bytes": source.nbytes,
        "dropped": source.stale,
        "seconds": seconds,
        "exports": assess_all(plan.contents),
        "format": plan.format.name,
    }
    if file.settings.is_sized:
        details |= {"target_bytes": plan.target_bytes, "reachable_bytes": list(reachable(plan, file.settings))}
    return QuantizeResult(file.output, plan.file_bytes, source.nbytes, details["bits_per_weight"], seconds, details)


def import_model(
    model: str | Path, output: str | Path, revision: str | None, gptq_format: str | None, force: bool
) -> QuantizeResult:
    require("--gptq-format", gptq_format or CONVENTIONS[0], one_of(CONVENTIONS))
    path = checkpoint_path(output, [Path(model).expanduser()], force)
    location = locate(model, revision)

    from woqtool.formats.foreign import ForeignModel
    from woqtool.formats.importing import plan_import, write_import

    started = time.perf_counter()
    foreign = ForeignModel(location, gptq_format)
    if path.exists() and any(path.samefile(location.path(name)) for name in foreign.weight_files.sizes):
        raise InputError(f"{path} is one of the model's own files. Choose another path with -o.")
    plan = plan_import(foreign)
    require_disk(path, plan.file_bytes, f"Writing {path}", "choose another disk with -o")
    write_import(foreign, plan, path, force)
    seconds, size = time.perf_counter() - started, sum(foreign.weight_files.sizes.values())
    details = plan.summary()
    details |= {"path": str(path), "format_version": plan.format_version, "seconds": seconds}
    return QuantizeResult(path, plan.file_bytes, size, details["bits_per_weight"], seconds, details)


def _output_for(output: str | Path, settings: QuantizeSettings) -> str | Path:
    suffix = Path(output).suffix.lower()
    if output == DEFAULT_PATH:
        return Path(DEFAULT_PATH).with_suffix(settings.format.suffix)
    if settings.gguf_type and suffix == ".safetensors":
        raise InputError(f"--gguf-type writes a GGUF. Use {ready_option(Path(output).with_suffix('.gguf'))}")
    if settings.target_size is not None and not settings.gguf_type and suffix == ".gguf":
        raise InputError(f"{output} would be a woq checkpoint. For a GGUF of that size, add --gguf-type auto.")
    return output


def _check_text(ladder: Sequence[QuantizeSettings], outputs: Sequence[Path]) -> None:
    settings = max(ladder, key=lambda settings: settings.needs_text)
    if unused := settings.unused():
        option = flag_of(unused[0])
        way_out = "tuned" if unused[0] == "tune_by" else "gptq"
        raise InputError(f"--method {settings.method} doesn't use {option}. Add --method {way_out}, or leave it out.")
    if settings.has_text_file:
        text = calibration_file(settings.calibration)
        if output := next((path for path in outputs if path.exists() and path.samefile(text)), None):
            raise InputError(f"{output} is the calibration text. Use {ready_option(Path(DEFAULT_PATH))}")
