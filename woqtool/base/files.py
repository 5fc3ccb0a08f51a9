"""Atomic writes, and detection of files that change while a job reads them."""

import glob
import hashlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import xxhash

from woqtool.base.errors import ChangedError, MachineError
from woqtool.base.text import human_bytes

PARTIAL_ENDING = re.compile(r"([0-9]{1,9})-[0-9a-f]{8}\.partial")  # the writer's process id, and a random token


def file_state(path: Path) -> tuple[int, ...] | None:
    """Returns a file's size, inode and times, or None if it is absent. Unlike the mtime, the ctime can't be reset."""
    try:
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns


def file_digest(path: Path, new_hash: Callable[[], Any] = xxhash.xxh3_128) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, new_hash).hexdigest()


class Watch:
    """The files that a job reads, each with the state that it had when the job first saw it."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.states = {path: file_state(path) for path in paths}

    def add(self, path: Path) -> None:
        self.states.setdefault(path, file_state(path))

    def require_unchanged(self, *paths: Path) -> None:
        """Raises if any of `paths`, or of all watched files if none is given, has changed. Call it after reading."""
        for path in paths or list(self.states):
            if file_state(path) != self.states[path]:
                raise ChangedError(f"{path} changed while woq was using it. Run again, once nothing is writing to it.")


def free_name(path: Path) -> Path:
    """Returns the first of `path`, path-2, path-3 and so on that doesn't exist."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([path], numbered) if not os.path.lexists(candidate))


def size_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return sum(map(size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


def existing_ancestor(path: Path) -> Path:
    path = path.absolute()
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def require_disk(path: Path, needed: int, purpose: str, way_out: str) -> None:
    folder = existing_ancestor(path)
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise MachineError(
            f"{purpose} needs {human_bytes(needed)}, and {folder} has {human_bytes(free)} free. "
            f"Free some space, or {way_out}."
        )


@contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Yields a hidden name beside `path` for unfinished work, and removes whatever is left there afterwards."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:50]}."
    for stale in path.parent.glob(f"{glob.escape(prefix)}*.partial"):  # left by killed runs
        owner = PARTIAL_ENDING.fullmatch(stale.name.removeprefix(prefix))
        if owner and not psutil.pid_exists(int(owner[1])):
            remove(stale)
    partial = path.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        yield partial
    finally:
        remove(partial)


def sync(file: Path) -> None:
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


@contextmanager
def atomic_path(path: Path, may_replace: Callable[[], bool]) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces `path` only on success. `may_replace` is called at the end, since
    another program may have written to `path` meanwhile."""
    with partial_path(path) as partial:
        yield partial
        sync(partial)
        if os.path.lexists(path) and not may_replace():
            instead = partial.rename(free_name(path.absolute()))
            raise ChangedError(f"{path} was written while woq worked, and is kept. woq's result is {instead}.")
        partial.replace(path)


@contextmanager
def atomic_write(path: Path, may_replace: bool = True) -> Iterator[BinaryIO]:
    with atomic_path(path, lambda: may_replace) as partial, partial.open("xb") as file:
        yield file


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
