"""`woq inspect`: what a checkpoint, a GGUF or another program's folder holds."""

from typing import TYPE_CHECKING, Any

from woqtool.base.errors import DamagedFileError, InputError, VerificationError
from woqtool.base.progress import notice
from woqtool.engines.fit import verify_fit
from woqtool.formats.contents import Contents
from woqtool.formats.table import assess_all
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.summary import summarize
from woqtool.targets.checkpoint import CheckpointTarget
from woqtool.targets.folder import FolderTarget
from woqtool.targets.opening import open_stored

if TYPE_CHECKING:  # the gguf package is slow to import
    from woqtool.storage.gguf.reader import GgufFile


def inspect_model(path: str, verify: bool) -> dict[str, Any]:
    """As `woq inspect --json` prints it."""
    try:
        target: Any = open_stored(path)
        if isinstance(target, CheckpointTarget):
            details, damaged = _checkpoint(target.checkpoint, verify)
        else:
            details, damaged = _folder(target) if isinstance(target, FolderTarget) else _gguf(target.file, verify)
    except DamagedFileError as error:
        raise (VerificationError(str(error)) if verify else error) from None
    return {"path": path} | details | ({"verified": not damaged, "damaged": damaged} if verify else {})


def _checkpoint(checkpoint: Checkpoint, verify: bool) -> tuple[dict[str, Any], list[str]]:
    damaged = checkpoint.damaged_tensors() if verify else []
    if verify and not damaged:
        try:
            verify_fit(checkpoint)
        except InputError as error:
            raise VerificationError(str(error)) from None
    details = {"format": "woq", "format_version": checkpoint.format_version, "source": checkpoint.source}
    details |= {"settings": checkpoint.settings, "files": checkpoint.file_names(), "has_checksums": True}
    details |= summarize(checkpoint.layers.values(), checkpoint.floats, checkpoint.ignored, checkpoint.file_bytes)
    return details | {"exports": {} if damaged else _exports(checkpoint)}, damaged


def _exports(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        return assess_all(Contents.of(checkpoint))
    except InputError as error:  # the rest of the summary still helps
        notice(f"Exports can't be assessed: {error}")
        return {}


def _gguf(file: "GgufFile", verify: bool) -> tuple[dict[str, Any], list[str]]:
    from woqtool.storage.gguf.summary import damaged_tensors, plain_keys, summarize_gguf
    from woqtool.storage.gguf.writer import file_type_name

    source = file.record.get("source") or {"imported": str(file.keys.get("general.name", file.label))}
    details = {"format": "gguf", "source": {"class": file.architecture} | source, "has_checksums": bool(file.record)}
    details |= {"settings": file.record.get("settings", {}), "files": list(file.sizes), "metadata": plain_keys(file)}
    details["file_type"] = file_type_name(file.keys.get("general.file_type"))
    return details | summarize_gguf(file) | {"exports": {}}, damaged_tensors(file) if verify else []


def _folder(target: FolderTarget) -> tuple[dict[str, Any], list[str]]:
    """This reads every packed weight, since only its values tell whether it is symmetric."""
    from woqtool.formats.foreign import ForeignModel
    from woqtool.formats.importing import plan_import

    plan = plan_import(foreign := ForeignModel(target.files, None))
    details = {"format": foreign.format, "source": plan.source, "settings": {}, "has_checksums": False}
    details |= summarize(plan.layers, plan.floats, plan.ignored, target.file_bytes)
    return details | {"files": target.files.all_files(), "exports": {}}, []
