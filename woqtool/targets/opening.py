"""Works out which kind of target a user has named."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from woqtool.base.advice import has_integers
from woqtool.base.errors import DamagedFileError, InputError
from woqtool.engines.remote.client import is_url
from woqtool.locations.locate import GGUF_ON_HUB, find_files, with_adapter
from woqtool.locations.model_files import CONFIG, ModelFiles
from woqtool.storage.opening import SUFFIXES, is_gguf, looks_like_hub_id
from woqtool.targets.checkpoint import CheckpointTarget
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.folder import FolderTarget
from woqtool.targets.quantized import Quantized
from woqtool.targets.server import ServerTarget


def open_target(
    model: str | Path,
    adapter: str | Path | None = None,
    source: Callable[[], ModelFiles] | None = None,
    served_name: str | None = None,
    beside: Iterable[object] = (),
) -> Quantized | FloatTarget:
    """Opens a target of any kind. `adapter` is for a float model, since a quantized one has its own merged already.
    `source` finds a server's float model. `beside` has the run's other models that a bare API key may be for."""
    if is_url(model):
        return ServerTarget.at(str(model), served_name, source or _no_source, beside)
    if served_name is not None:
        raise InputError(f"--served-name is for a server's URL, and {model} is none. Leave it out.")
    path = Path(model).expanduser()
    if not path.exists() and (named := GGUF_ON_HUB.fullmatch(str(model))):
        return _open_gguf(named)
    if path.is_file() or (path.suffix.lower() in SUFFIXES and not path.is_dir()):
        return _file_target(path)
    files = find_files(model)
    if files.has_only_ggufs:
        return _open_gguf(files)
    if CONFIG in files.names and not files.has_adapter and has_integers(files.undeclared()[1]):
        return FolderTarget(files)
    return FloatTarget(with_adapter(files, adapter))


def open_quantized(
    model: str | Path,
    source: Callable[[], ModelFiles] | None = None,
    served_name: str | None = None,
    beside: Iterable[object] = (),
) -> Quantized:
    path = Path(model).expanduser()
    is_named = is_url(model) or path.is_dir() or looks_like_hub_id(model) or GGUF_ON_HUB.fullmatch(str(model))
    target = open_target(model, None, source, served_name, beside) if is_named or served_name else _file_target(path)
    if isinstance(target, FloatTarget) and not path.is_dir():
        raise InputError(f"{model} is a float model. Make a checkpoint of it with `woq quantize {model}`.")
    return target if isinstance(target, Quantized) else CheckpointTarget.at(path)


def open_stored(model: str) -> Quantized:
    if is_url(model):
        raise InputError("A server's weights can't be looked at. Give its file, or score it with `woq eval`.")
    return open_quantized(model)


def open_cached(path: Path) -> Quantized:
    """Opens a file that woq made. Raises InputError if it is absent or damaged."""
    target = _file_target(path, is_watched=False)
    if not target.settings:
        raise DamagedFileError(f"{path} has lost its checksums. Run again.")
    target.verify()
    return target


def _file_target(path: Path, is_watched: bool = True) -> Quantized:
    if not is_gguf(path):
        return CheckpointTarget.at(path)
    from woqtool.targets.gguf import GgufTarget  # The gguf package is slow to import.

    return GgufTarget.at(path, is_watched)


def _open_gguf(place: re.Match[str] | ModelFiles) -> Quantized:
    from woqtool.storage.gguf.locate import open_on_hub, open_within
    from woqtool.targets.gguf import GgufTarget  # the gguf package is slow to import

    if isinstance(place, ModelFiles):
        return GgufTarget(place.label, open_within(place))
    return GgufTarget(place[0], partial(open_on_hub, place[1], place[2]))


def _no_source() -> ModelFiles:
    raise InputError("A server is sent the float model's tokens. Give that with --source, or in a recipe with `model`.")
