"""A cache of finished work, keyed by its inputs. Every key includes the build, so new code gets no stale result."""

import functools
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
import xxhash
from numpy.typing import NDArray

import woqtool
from woqtool import _native
from woqtool.base import checksummed
from woqtool.base.errors import InputError
from woqtool.base.files import file_digest, remove, size_of
from woqtool.base.progress import notice

if TYPE_CHECKING:
    import filelock

LIBRARIES = (
    "torch",
    "transformers",
    "lm-eval",
    "datasets",
    "tokenizers",
    "numpy",
    "gguf",
    "peft",
    "sentencepiece",
    "jinja2",
)
ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(json|array|npy|safetensors|gguf|panels|work|unfinished)")
PARTIAL_NAME = re.compile(rf"\.({ENTRY_NAME.pattern})(\.[0-9a-f-]+)?\.partial")
# An interrupted calibration is hours of work and may exceed the size cap, so it is exempt and expires by age instead.
UNFINISHED = ".unfinished"
UNFINISHED_SECONDS = 30 * 86400
# A model's panels record the build that made them. So their key leaves it out, and new ones replace stale ones.
PANELS = ".panels"


class UnusableCache(InputError):
    """The cache's folder can't be made."""


def folder_digest(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return xxhash.xxh3_128_hexdigest(repr([(p.relative_to(folder).as_posix(), file_digest(p)) for p in files]).encode())


def small_file_digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns digests for a cache key, since a model's fingerprint omits its chat template and generation settings."""
    return {name: xxhash.xxh3_64_hexdigest(data) for name, data in files.items()}


def code_id() -> list[str]:
    """Returns digests of woq's Python and of its kernels."""
    return [folder_digest(Path(woqtool.__file__).parent), file_digest(Path(_native.__file__))]


@functools.cache
def build_id() -> str:
    """Returns a digest of woq's Python, its kernels, and the versions of libraries that affect a file or a score."""
    return xxhash.xxh3_64_hexdigest(repr([*code_id(), *map(metadata.version, LIBRARIES)]).encode())


class Cache:
    """A cache that concurrent runs may share. An entry is locked while it is made or used, and appears atomically."""

    def __init__(self, require_unchanged: Callable[[], None] = lambda: None) -> None:
        """`require_unchanged` is called before a value is stored, and raises if the value's inputs have changed."""
        self.require_unchanged = require_unchanged
        root = os.environ.get("WOQ_CACHE_DIR") or platformdirs.user_cache_dir("woq")
        self.folder = Path(root).expanduser() / "entries"
        setting = os.environ.get("WOQ_CACHE_MAX_GB") or "20"
        if not re.fullmatch(r"\d+(\.\d*)?", setting.strip()):
            raise InputError(f"WOQ_CACHE_MAX_GB must be a number, such as 50, not {setting!r}.")
        self.max_bytes = float(setting) * 1e9
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UnusableCache(
                f"Can't make the cache {self.folder} ({error.strerror}). Move it with WOQ_CACHE_DIR."
            ) from error

    @contextmanager
    def entry(self, key: object, suffix: str) -> Iterator[Path]:
        """Locks an entry and yields its path, which exists only if the work has been done."""
        path = self.path(key, suffix)
        lock = _lock_of(path)
        try:
            held = lock.acquire(timeout=2)
        except TimeoutError:
            notice("Waiting for another run that shares this cache.")
            held = lock.acquire()
        with held:
            with suppress(OSError):
                os.utime(path)
            yield path

    def value(self, key: object, make: Callable[[], Any]) -> Any:
        """Returns the cached JSON value, and calls `make` for it first if the entry is absent or damaged."""
        with self.entry(key, ".json") as path:
            if (data := checksummed.read(path)) is None:
                data = json.dumps(make()).encode()
                self.require_unchanged()
                checksummed.write(path, data)
            return json.loads(data)

    def array(self, key: object, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        with self.entry(key, ".array") as path:
            if (arrays := checksummed.read_arrays(path)) is None:
                arrays = {"values": make()}
                self.require_unchanged()
                checksummed.write_arrays(path, arrays)
            return arrays["values"]

    @contextmanager
    def pinned(self, key: object, suffix: str) -> Iterator[Path]:
        """Yields an entry's path, and keeps `trim` from removing it. Unlike `entry`, this blocks no other run."""
        path = self.path(key, suffix)
        pin = _lock_at(path.with_name(f"{path.name}.{secrets.token_hex(8)}.pin"), thread_local=False)
        Path(_lock_of(path).lock_file).touch()
        try:
            with pin:
                yield path
        finally:
            Path(pin.lock_file).unlink(missing_ok=True)

    @contextmanager
    def scratch(self, key: object) -> Iterator[Path]:
        """Yields a folder that is removed afterwards, or by a later `trim` if the process is killed."""
        with self.entry(key, ".work") as folder:
            folder.mkdir(exist_ok=True)
            try:
                yield folder
            finally:
                remove(folder)

    def unfinished_bytes(self) -> int:
        return sum(map(size_of, self.folder.glob(f"*{UNFINISHED}")))

    def trim(self) -> None:
        """Removes the least recently used entries until the rest fit. Scores (JSON) cost most per byte, and go last."""
        entries = []
        for path in self.folder.iterdir():
            if (partial := PARTIAL_NAME.fullmatch(path.name)) and _is_entry(entry := path.with_name(partial[1])):
                with suppress(TimeoutError), _lock_of(entry).acquire(timeout=0):  # left by a killed run
                    if not _is_pinned(entry):
                        remove(path)
            elif path.suffix == UNFINISHED and _is_entry(path):
                with suppress(TimeoutError, FileNotFoundError), _lock_of(path).acquire(timeout=0):
                    if time.time() - path.stat().st_mtime > UNFINISHED_SECONDS:
                        remove(path)
            elif _is_entry(path):
                with suppress(FileNotFoundError):
                    entries.append((path.suffix == ".json", path.stat().st_mtime, size_of(path), path))
        excess = sum(size for _, _, size, _ in entries) - self.max_bytes
        for _, _, size, path in sorted(entries):
            if excess <= 0:
                break
            # Windows refuses to remove a file that a run has mapped.
            with suppress(TimeoutError, PermissionError), _lock_of(path).acquire(timeout=0):
                if not _is_pinned(path):
                    remove(path)
                    excess -= size

    def path(self, key: object, suffix: str) -> Path:
        """Returns an entry's path without locking it, which is enough to read a file that is replaced atomically."""
        build = None if suffix == PANELS else build_id()
        name = xxhash.xxh3_128_hexdigest(json.dumps([build, key], sort_keys=True, default=repr).encode())
        return self.folder / f"{name}{suffix}"


def _is_entry(path: Path) -> bool:
    """Whether the cache made this path. A user's file may have such a name too, but has no lock file beside it."""
    return bool(ENTRY_NAME.fullmatch(path.name)) and Path(_lock_of(path).lock_file).exists()


def _is_pinned(path: Path) -> bool:
    for pin in path.parent.glob(f"{path.name}.*.pin"):
        try:
            with _lock_at(pin, timeout=0):  # The lock is free only if the pin's run was killed.
                pass
        except TimeoutError:
            return True
        pin.unlink(missing_ok=True)
    return False


def _lock_of(path: Path) -> "filelock.BaseFileLock":
    return _lock_at(path.with_name(f"{path.name}.lock"))


def _lock_at(path: Path, **options: Any) -> "filelock.BaseFileLock":
    import filelock  # It is slow to import, and mapping a model's panels takes no lock.

    return filelock.FileLock(path, **options)
