"""Checks an output path before any work is done."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from woqtool.base.errors import InputError
from woqtool.base.files import existing_ancestor, free_name
from woqtool.base.progress import notice
from woqtool.locations import model_files
from woqtool.storage.checkpoint.reader import DEFAULT_PATH
from woqtool.storage.inventory import CHECKPOINT, GGUF, FileFormat

OTHER_MODEL_FILES = ("*.index.json", "*-of-*", "gptq_model*", "quant*_config.json")


def checkpoint_path(
    output: str | Path, folders: Sequence[Path], may_replace: bool, kind: FileFormat = CHECKPOINT
) -> Path:
    """Validates and returns the output path. `folders` hold the model's own files, which must not be overwritten."""
    path = Path(output).expanduser()
    if _names_folder(output):
        raise InputError(f"{path} is a folder, and a checkpoint is one file. Use {ready_option(path / DEFAULT_PATH)}")
    require_not_input(path, folders)
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Use {ready_option(Path(DEFAULT_PATH))}")
    require_writable(path, may_replace)
    if path.suffix.lower() == GGUF.suffix and kind != GGUF:
        notice(
            f"{path} will be a woq checkpoint and no GGUF, so llama.cpp won't load it. For a GGUF, quantize with "
            f"--gguf-type Q4_K_M, or run: woq export --format gguf {ready_option(path)}"
        )
    return path


def mtp_name(name: str) -> str:
    """Returns the name by which llama.cpp finds the block for multi-token prediction beside a GGUF."""
    return f"mtp-{name}"


def ladder_folder(output: str | Path, stem: str, is_gguf: bool, is_list: bool) -> Path | None:
    """Returns the folder that gets a GGUF of each size, or None if `output` names one file."""
    path = Path(output).expanduser()
    if not is_list:
        return path if is_gguf and _names_folder(output) else None
    if output == DEFAULT_PATH:
        return Path(f"{stem}-GGUF")
    if path.is_file() or (path.suffix.lower() in (GGUF.suffix, CHECKPOINT.suffix) and not _names_folder(output)):
        raise InputError(
            f"A list for --gguf-type fills a folder, and {path} is a file. Use {ready_option(path.with_suffix(''))}"
        )
    return path


def file_stem(name: str) -> str:
    """Returns a model's name as the start of a file's name, which is safe in a shell and in a URL."""
    return re.sub(r"[^A-Za-z0-9.]+", "-", name.rpartition("/")[2]).strip("-.")[:60] or "model"


def _names_folder(output: str | Path) -> bool:
    return Path(output).expanduser().is_dir() or str(output).endswith(("/", os.sep))


def require_not_input(path: Path, folders: Sequence[Path]) -> None:
    if any(_is_input(path, folder) for folder in folders):
        raise InputError(f"{path} is one of the model's own files. Use {ready_option(Path(DEFAULT_PATH))}")


def require_writable(path: Path, may_replace: bool) -> None:
    if os.path.lexists(path) and not may_replace:
        raise InputError(f"{path} exists. Pass --force to replace it, or use {ready_option(path)}")
    folder = existing_ancestor(path.parent)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Can't write {path}: {folder} is not a writable folder. Choose another path with -o.")


def _is_input(path: Path, model: Path) -> bool:
    """Whether writing `path` would replace a file of the model, or add one that would be read as such."""
    if path.resolve().is_relative_to(model_files.hub_cache().resolve()):
        return True
    if not model.is_dir():
        return False
    folder = model_files.Folder(model)
    patterns = [*model_files.SMALL_FILES, *model_files.WEIGHT_FILES, *model_files.ADAPTER_FILES, *OTHER_MODEL_FILES]
    with suppress(InputError):
        patterns += folder.weight_files
    if path.parent.resolve() == model.resolve() and model_files.matching([path.name], patterns):
        return True
    return path.exists() and any(path.samefile(model / name) for name in model_files.matching(folder.names, patterns))


def ready_option(path: Path) -> str:
    return f"-o {shlex.quote(str(free_name(path)))}"
