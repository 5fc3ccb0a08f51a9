"""Resolves the name that a user or a checkpoint gives for a model to the model's files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import utils as hub_utils

from woqtool.base.advice import gguf_refusal
from woqtool.base.errors import InputError, WoqError
from woqtool.base.progress import notice
from woqtool.locations.hub import locate_on_hub
from woqtool.locations.model_files import ADAPTER_CONFIG, CONFIG, Adapted, Folder, ModelFiles

GGUF_ON_HUB = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/[\w.-]+):([\w.-]+)")


def locate(model: str | Path, revision: str | None = None, adapter: str | Path | None = None) -> ModelFiles:
    return with_adapter(find_files(model, revision), adapter)


def with_adapter(location: ModelFiles, adapter: str | Path | None) -> ModelFiles:
    """Combines a model with `adapter`. If `location` is itself an adapter, combines it with the base that it names."""
    if adapter is not None:
        return _adapted(location, find_files(adapter))
    return _with_own_base(location) if _is_bare_adapter(location) else location


def locate_source(
    path: Path, named: Mapping[str, Any], source: str | Path | None, adapter: str | Path | None = None
) -> ModelFiles:
    """Finds the float model that the file at `path` was made from. `named` is that file's record of its source, which
    is used where `source` or `adapter` is not given."""
    if source is None and "imported" in named:
        raise InputError(
            f"{path} was imported, or made by another program, so it doesn't name its float model. "
            "Give that with --source, or in a recipe with `model`."
        )
    named_adapter = named.get("adapter")
    base = None if source is None else _find_at_commit(source, [named, named_adapter or {}])
    tuning = None if adapter is None else _find_at_commit(adapter, [named_adapter or {}])
    if base is not None and tuning is None and _is_bare_adapter(base):
        base, tuning = None, base
    if tuning is None and named_adapter and not (base and base.has_adapter):
        tuning = _find_recorded(named_adapter, path, ADAPTER_CONFIG)
        if tuning is None:
            raise _not_found(path, "an adapter", named_adapter, "--adapter, or in a recipe with `adapter`")
    base = base or _find_recorded(named, path, CONFIG)
    if tuning is not None:
        return _with_own_base(tuning) if base is None else _adapted(base, tuning)
    if base is None:
        raise _not_found(path, "a folder", named, "--source, or in a recipe with `model`")
    return base


def find_files(model: str | Path, revision: str | None = None) -> ModelFiles:
    path = Path(model).expanduser()
    if str(model) and path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for Hub models, and {model} is a folder. Leave it out.")
        return Folder(path)
    if GGUF_ON_HUB.fullmatch(str(model)) or path.suffix.lower() == ".gguf":
        raise gguf_refusal(str(model))
    if path.is_file():
        raise InputError(f"{model} is a file. Give the folder that holds the model or the adapter, or a Hub id.")
    try:
        hub_utils.validate_repo_id(str(model))
    except hub_utils.HFValidationError as error:
        raise InputError(f"There is no folder {str(model)!r}, and that is not a Hub id. Check the path.") from error
    return locate_on_hub(str(model), revision)


def _find_at_commit(model: str | Path, recorded: list[Mapping[str, Any]]) -> ModelFiles:
    """Finds a model's files, at the recorded commit if one of `recorded` has the same Hub id."""
    commits = [str(named.get("commit")) for named in recorded if named.get("hub_id") == str(model)]
    return find_files(model, commits[0] if commits and not Path(model).is_dir() else None)


def _find_recorded(named: Mapping[str, Any], path: Path, marker: str) -> ModelFiles | None:
    """Finds a recorded source. A folder must be in the working folder or beside `path`, and hold the file `marker`."""
    if "hub_id" in named:
        return locate_on_hub(str(named["hub_id"]), str(named.get("commit")))
    name = Path(str(named.get("folder"))).name
    beside = path.resolve().parent
    places = (Path(name), beside / name, *(place for place in (Path.cwd(), beside) if place.name == name))
    return next((Folder(place) for place in places if (place / marker).is_file()), None)


def _not_found(path: Path, kind: str, named: Mapping[str, Any], option: str) -> InputError:
    return InputError(
        f"{path} was made from {kind} named {named.get('folder')!r}, which is neither here nor beside it. "
        f"Give its path with {option}."
    )


def _is_bare_adapter(location: ModelFiles) -> bool:
    return location.has_adapter and not location.has_weights


def _adapted(base: ModelFiles, adapter: ModelFiles) -> ModelFiles:
    adapter.adapter_config()  # These two calls raise if the adapter is incomplete.
    adapter.adapter_weight_file()
    if not base.has_adapter:
        if _is_bare_adapter(adapter) and CONFIG in adapter.names:
            notice(f"As in PEFT, the {CONFIG} of {base.label} is used, and not that of {adapter.label}.")
        return Adapted(base, adapter)
    if base.has_weights and base.state == adapter.state:
        return base
    raise InputError(
        f"{base.label} has an adapter of its own, and woq merges only one. "
        f"Merge that with PEFT first, or give the plain base model with --adapter {adapter.label}."
    )


def _with_own_base(adapter: ModelFiles) -> ModelFiles:
    config = adapter.adapter_config()
    name, way_out = config.get("base_model_name_or_path"), f"Give the base model, and --adapter {adapter.label}."
    if not name or not isinstance(name, str):
        raise InputError(f"{adapter.label} is an adapter that doesn't name its base model. {way_out}")
    # The name may be a path relative to the folder in which training was started, which is often above the adapter.
    if isinstance(adapter, Folder) and not Path(name).exists():
        candidates = (folder / name for folder in adapter.folder.parents)
        name = next((str(path) for path in candidates if (path / CONFIG).is_file()), name)
    try:
        base = find_files(name, None if Path(name).is_dir() else config.get("revision"))
    except WoqError as error:
        raise type(error)(f"{adapter.label} is an adapter of {name}, which can't be had. {error} {way_out}") from error
    return _adapted(base, adapter)
