"""`woq quantize`, from its arguments to its result. The quick checks come before the slow imports."""

import itertools
import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from woqtool.checkpoint.reader import DEFAULT_PATH
from woqtool.checkpoint.summary import summarize
from woqtool.engine.runtime import RuntimeOptions
from woqtool.errors import InputError
from woqtool.files import existing_ancestor
from woqtool.methods.text import calibration_file, is_file_name
from woqtool.models import location as locations
from woqtool.pipeline.settings import SELF, QuantizeSettings
from woqtool.progress import notice


@dataclass(frozen=True)
class QuantizeResult:
    path: Path
    file_bytes: int
    source_bytes: int
    bits_per_weight: float | None  # of the block linears: codes, scales and zero points
    seconds: float  # imports apart
    details: dict[str, Any]  # what `woq quantize --json` prints


def quantize_model(
    model: str | Path,
    output: str | Path,
    settings: QuantizeSettings,
    options: RuntimeOptions,
    *,
    revision: str | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> QuantizeResult:
    runtime = options.resolve()
    if str(output).endswith(("/", os.sep)):
        raise _not_a_file(Path(output))
    path = Path(output).expanduser()
    _check_output(path, Path(model).expanduser(), force or dry_run)
    _check_text(settings, path)
    location = locations.locate(model, revision)
    location.weight_files()

    from woqtool.models.source import SourceModel
    from woqtool.pipeline.make import make_checkpoint
    from woqtool.pipeline.plan import make_plan

    started = time.perf_counter()
    source = SourceModel(location)
    plan = make_plan(source, settings)
    if not dry_run:
        plan = make_checkpoint(source, plan, settings, path, runtime)
    elif settings.target_bits is not None:
        notice("--target-bits measures the layers in the real run. This plan has the widest single width that fits.")
    seconds = time.perf_counter() - started
    details: dict[str, Any] = summarize(plan.layers, plan.floats, plan.ignored, plan.file_bytes) | {
        "path": str(path),
        "dry_run": dry_run,
        "source": plan.source,
        "source_bytes": source.nbytes,
        "settings": plan.settings,
        "dropped": source.stale,
        "seconds": seconds,
    }
    return QuantizeResult(path, plan.file_bytes, source.nbytes, details["bits_per_weight"], seconds, details)


def _check_output(path: Path, model: Path, may_replace: bool) -> None:
    if path.is_dir():
        raise _not_a_file(path)
    if _is_input(path, model):
        raise InputError(f"{path} is one of the model's own files. Use {_ready_option(Path(DEFAULT_PATH))}")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Use {_ready_option(Path(DEFAULT_PATH))}")
    if path.exists() and not may_replace:
        raise InputError(f"{path} exists. Pass --force to replace it, or use {_ready_option(path)}")
    folder = existing_ancestor(path.parent)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Can't write {path}: {folder} is not a writable folder. Choose another path with -o.")


def _check_text(settings: QuantizeSettings, output: Path) -> None:
    if unused := settings.unused():
        option = f"--{unused[0].replace('_', '-')}"
        way_out = "tuned" if unused[0] == "tune_by" else "gptq"
        raise InputError(f"--method {settings.method} doesn't use {option}. Add --method {way_out}, or leave it out.")
    if settings.calibration != SELF and is_file_name(settings.calibration):
        text = calibration_file(settings.calibration)
        if output.exists() and output.samefile(text):
            raise InputError(f"{output} is the calibration text. Use {_ready_option(Path(DEFAULT_PATH))}")


def _is_input(path: Path, model: Path) -> bool:
    """Whether writing `path` would replace a file of the model, or add one that would be read as such."""
    if path.resolve().is_relative_to(locations.hub_cache().resolve()):
        return True
    if not model.is_dir():
        return False
    folder = locations.Folder(model)
    patterns = (
        *locations.SMALL_FILES,
        *locations.WEIGHT_FILES,
        "*.index.json",
        "*-of-*",
        *folder.weight_files(),
    )
    if path.parent.resolve() == model.resolve() and locations.matching([path.name], patterns):
        return True
    return path.exists() and any(path.samefile(model / name) for name in locations.matching(folder.names, patterns))


def _not_a_file(folder: Path) -> InputError:
    return InputError(f"{folder} is a folder, and a checkpoint is one file. Use {_ready_option(folder / DEFAULT_PATH)}")


def _ready_option(path: Path) -> str:
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return f"-o {shlex.quote(str(next(p for p in itertools.chain([path], others) if not p.exists())))}"
