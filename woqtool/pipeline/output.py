"""Checks a path to be written, before any work."""

import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from woqtool.checkpoint.reader import DEFAULT_PATH
from woqtool.errors import InputError
from woqtool.files import existing_ancestor
from woqtool.models import location as locations


def checkpoint_path(output: str | Path, model: Path, may_replace: bool, weight_files: Sequence[str]) -> Path:
    path = Path(output).expanduser()
    if path.is_dir() or str(output).endswith(("/", os.sep)):
        raise _not_a_file(path)
    if _is_input(path, model, weight_files):
        raise InputError(f"{path} is one of the model's own files. Use {ready_option(Path(DEFAULT_PATH))}")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Use {ready_option(Path(DEFAULT_PATH))}")
    require_writable(path, may_replace)
    return path


def require_writable(path: Path, may_replace: bool) -> None:
    if path.exists() and not may_replace:
        raise InputError(f"{path} exists. Pass --force to replace it, or use {ready_option(path)}")
    folder = existing_ancestor(path.parent)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Can't write {path}: {folder} is not a writable folder. Choose another path with -o.")


def _is_input(path: Path, model: Path, weight_files: Sequence[str]) -> bool:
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
        *weight_files,
    )
    if path.parent.resolve() == model.resolve() and locations.matching([path.name], patterns):
        return True
    return path.exists() and any(path.samefile(model / name) for name in locations.matching(folder.names, patterns))


def _not_a_file(folder: Path) -> InputError:
    return InputError(f"{folder} is a folder, and a checkpoint is one file. Use {ready_option(folder / DEFAULT_PATH)}")


def ready_option(path: Path) -> str:
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return f"-o {shlex.quote(str(next(p for p in itertools.chain([path], others) if not p.exists())))}"
