"""Recognizes a model file's format, and opens the checkpoint or the GGUF that a user has named."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from woqtool.base.errors import InputError
from woqtool.storage.checkpoint.reader import Checkpoint

if TYPE_CHECKING:
    from woqtool.storage.gguf.reader import GgufFile

SUFFIXES = (".safetensors", ".gguf")


def is_gguf(path: Path) -> bool:
    """Whether a file is a GGUF. Its content decides, since Ollama's files have no extension."""
    if not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith(b"GGUF") or (path.suffix.lower() == ".gguf" and not start.endswith(b"{"))


def looks_like_hub_id(model: str | Path) -> bool:
    return str(model).count("/") == 1 and not Path(model).expanduser().parent.exists()


def open_model_file(model: str | Path) -> "Checkpoint | GgufFile":
    """Opens a file by its path, or a GGUF by its folder or Hub reference. Only what that form needs is imported."""
    path = Path(model).expanduser()
    if not path.is_file() and (found := _gguf_within(model, path)):
        return found
    if not is_gguf(path):
        return Checkpoint(path)
    from woqtool.storage.gguf.locate import open_file

    return open_file(path)


def _gguf_within(model: str | Path, path: Path) -> "GgufFile | None":
    from woqtool.locations.locate import GGUF_ON_HUB, find_files
    from woqtool.storage.gguf.locate import open_on_hub, open_within

    if not path.exists() and (named := GGUF_ON_HUB.fullmatch(str(model))):
        return open_on_hub(named[1], named[2])
    is_hub_id = looks_like_hub_id(model) and path.suffix.lower() not in SUFFIXES and re.match(r"\w", str(model))
    if not (str(model) and path.is_dir()) and not is_hub_id:
        return None
    if (files := find_files(model)).has_only_ggufs:
        return open_within(files)
    if is_hub_id:
        raise InputError(f"{model} is neither a checkpoint nor a GGUF. Make one of it with `woq quantize {model}`.")
    return None
