"""Writing files so that a failure loses nothing."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import psutil

from woqtool.errors import MachineError
from woqtool.text import human_bytes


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
def atomic_path(path: Path) -> Iterator[Path]:
    """Where to make a file or a folder. `path` appears whole or not at all, and an older one survives until then."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:50]}."
    for stale in path.parent.glob(f"{glob.escape(prefix)}*.partial"):  # what kill -9 left behind
        owner = stale.name.removeprefix(prefix).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            remove(stale)
    partial = path.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*") if partial.is_dir() else [partial]):
            with file.open("rb+") as opened:
                os.fsync(opened.fileno())
        if partial.is_dir() and path.exists():  # no system call replaces a folder that has files
            old = path.rename(partial.with_suffix(".old"))
            try:
                partial.rename(path)
            finally:
                remove(old) if path.exists() else old.rename(path)
        else:
            partial.replace(path)
    finally:
        remove(partial)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as partial, partial.open("xb") as file:
        yield file


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
