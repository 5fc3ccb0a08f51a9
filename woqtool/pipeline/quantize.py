"""`woq quantize` and `woq import`, from their arguments to a file. The quick checks come before the slow imports."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.files import require_disk
from woqtool.base.option import flag_of, one_of, require
from woqtool.base.progress import notice
from woqtool.calibration.text import calibration_file
from woqtool.formats.gptq import CONVENTIONS
from woqtool.formats.table import assess_all
from woqtool.locations.locate import locate
from woqtool.locations.model_files import CONFIG
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.output import checkpoint_path, ready_option, require_not_input
from woqtool.pipeline.plan import make_plan
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.sizing import fitted, reachable
from woqtool.pipeline.write import write_file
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


def quantize_model(
    model: str | Path,
    output: str | Path,
    settings: QuantizeSettings,
    options: RuntimeOptions,
    *,
    revision: str | None = None,
    adapter: str | Path | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> QuantizeResult:
    runtime = options.resolve()
    folders = [Path(name).expanduser() for name in (model, adapter) if name is not None]
    path = checkpoint_path(_output_for(output, settings), folders, force or dry_run, settings.format)
    _check_text(settings, path)
    location = locate(model, revision, adapter)
    location.all_files()  # This reports a missing file before the slow imports.
    if location.has_adapter:  # The base model may be known only now, from the adapter's config.
        require_not_input(path, [location.path(CONFIG).parent])

    source = SourceModel(location)
    started = time.perf_counter()
    plan = make_plan(source, settings)
    if not dry_run:
        plan = make_file(source, plan, settings, path, runtime, force)
    elif settings.target_bits is not None:
        notice("--target-bits measures the layers in the real run. This plan has the widest single width that fits.")
    elif settings.is_sized:
        notice("The real run measures the layers. This plan takes them all to matter alike.")
        plan = fitted(plan, settings, {})
    seconds = time.perf_counter() - started
    details: dict[str, Any] = plan.summary() | {
        "path": str(path),
        "dry_run": dry_run,
        "source_bytes": source.nbytes,
        "dropped": source.stale,
        "seconds": seconds,
        "exports": assess_all(plan.contents),
        "format": plan.format.name,
    }
    if settings.is_sized:
        details |= {"target_bytes": plan.target_bytes, "reachable_bytes": list(reachable(plan, settings))}
    return QuantizeResult(path, plan.file_bytes, source.nbytes, details["bits_per_weight"], seconds, details)


def make_file(
    source: SourceModel,
    plan: Plan,
    settings: QuantizeSettings,
    output: Path,
    runtime: Runtime,
    force: bool,
    effort: Effort | None = None,
) -> Plan:
    """Writes the file, and returns its final plan. Without an `effort`, the free memory decides the effort."""
    if settings.needs_text:
        from woqtool.pipeline.calibrate import write_calibrated  # torch is slow to import.

        return write_calibrated(source, plan, settings, output, runtime, force, effort)
    write_file(source, plan, output, runtime, force)
    return plan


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


def _check_text(settings: QuantizeSettings, output: Path) -> None:
    if unused := settings.unused():
        option = flag_of(unused[0])
        way_out = "tuned" if unused[0] == "tune_by" else "gptq"
        raise InputError(f"--method {settings.method} doesn't use {option}. Add --method {way_out}, or leave it out.")
    if settings.has_text_file:
        text = calibration_file(settings.calibration)
        if output.exists() and output.samefile(text):
            raise InputError(f"{output} is the calibration text. Use {ready_option(Path(DEFAULT_PATH))}")
