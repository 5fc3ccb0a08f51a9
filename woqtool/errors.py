"""The errors that woq raises on purpose. Each message names the cause and the way out."""

import difflib
from collections.abc import Collection, Iterable


class WoqError(Exception):
    exit_code = 2


class VerificationError(WoqError):
    """A check that the user asked for has failed."""

    exit_code = 1


class InputError(WoqError):
    """A bad option, model, data file or checkpoint."""


class DamagedFileError(InputError):
    """A file of the right kind whose contents are cut short or corrupt."""


class MachineError(WoqError):
    """The network, the disk, the memory or the CPU is not up to the job."""

    exit_code = 3


def nearest(name: str, candidates: Iterable[str], count: int = 3) -> str:
    """The candidates most like a mistyped name, for a message."""
    return ", ".join(difflib.get_close_matches(name, list(candidates), n=count, cutoff=0))


def require_choice(option: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice and type(value) is type(choice) for choice in choices):
        raise InputError(f"{option} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def require_count(option: str, value: object, least: int = 1, most: int = 2**31 - 1) -> None:
    """Accepts None, which stands for the default."""
    if value is not None and not (type(value) is int and least <= value <= most):
        raise InputError(f"{option} must be a whole number from {least} to {most:,}, not {value!r}.")


def first_line(error: BaseException) -> str:
    """Another library's message, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
