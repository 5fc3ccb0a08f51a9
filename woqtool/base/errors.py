"""The errors that woq raises on purpose. Each message names the cause and the way out."""

import difflib
import errno
from collections.abc import Iterable, Mapping

BAD_PATH = (
    errno.ENOENT,
    errno.EACCES,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ENAMETOOLONG,
    errno.ELOOP,
    errno.EEXIST,
)


class WoqError(Exception):
    exit_code = 2
    details: Mapping[str, object] = {}  # further keys for the error's JSON


class VerificationError(WoqError):
    """A check that the user asked for has failed."""

    exit_code = 1


class InputError(WoqError):
    """A bad option, model, data file or checkpoint."""


class DamagedFileError(InputError):
    """A file of the right kind whose contents are cut short or corrupt."""


class ChangedError(InputError):
    """Something else wrote to a file that a job was using."""


class MachineError(WoqError):
    """The network, the disk, the memory or the CPU is not up to the job."""

    exit_code = 3


class Lacking(MachineError):
    """The requested hardware is absent, so a gate may skip the variant. Broken kernels never raise this."""


class Unsupported(Exception):
    """A model has a feature that the native engine or a format lacks. The catcher tells the user what to do."""


def nearest(name: str, candidates: Iterable[str], count: int = 3) -> str:
    """Lists the candidates that are most like a mistyped name."""
    return ", ".join(difflib.get_close_matches(name, list(candidates), n=count, cutoff=0))


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def explain(error: Exception) -> WoqError:
    if isinstance(error, WoqError):
        return error
    if isinstance(error, OSError) and error.errno:
        cause = f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
        if error.errno in BAD_PATH:
            return InputError(f"{cause} Check the path and its permissions.")
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return MachineError(f"{cause} Free some space, or write to another disk.")
        return MachineError(f"{cause} Check the disk and the network, then try again.")
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return MachineError("Out of memory. Close other programs, or lower --batch-size or --context.")
    return MachineError(f"Unexpected {type(error).__name__}: {first_line(error)}. Run again with --debug to see where.")
