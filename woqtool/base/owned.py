"""Distinguishes woq's files from the user's, so that woq replaces or deletes only its own. A hidden record beside the
files holds their digests, and so travels with the folder to another machine."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from woqtool.base.errors import ChangedError, InputError
from woqtool.base.files import existing_ancestor, file_digest, file_state, free_name, partial_path, sync, write_text

MAX_RECORD_BYTES = 1_000_000
BINARY_SUFFIXES = (".gguf", ".safetensors")


@dataclass(frozen=True)
class Owner:
    """The job that some files were written for. Other jobs leave those files alone."""

    key: str = ""
    label: str = ""  # names the job in a message


class OwnedFiles:
    """One output of woq, such as a report or a shipped model, in a folder that may also hold the user's files."""

    def __init__(self, folder: Path, name: str, way_out: str, owner: Owner | None = None) -> None:
        """`name` identifies this output within the folder. `way_out` tells the user how to write elsewhere."""
        self.folder = folder
        self.record = folder / f".{name[:200]}.woq"
        self._way_out = way_out
        self._owner = owner or Owner()

    def unchanged(self) -> list[str]:
        """Returns the names of the files that woq wrote for this owner, and that nobody has changed since."""
        owner, digests = self._read()
        if owner.key != self._owner.key:
            return []
        return [name for name, known in digests.items() if self._digest(name) in known]

    def conflict(self, names: Iterable[str]) -> str | None:
        """Says why writing these files would lose something, or returns None if it wouldn't."""
        owner, digests = self._read()
        unchanged = self.unchanged()
        for name in names:
            path = self.folder / name
            if name in unchanged or not os.path.lexists(path) or _is_empty_file(path):
                continue
            if name not in digests:
                return f"{path} exists, and woq has no record of writing it"
            if owner.key != self._owner.key:
                return f"{path} was written for {owner.label}"
            return f"{path} has changed since woq wrote it"
        return None

    def require_free(self, names: Iterable[str]) -> None:
        """Checks, before any long work, that these files can be written and that nothing would be lost."""
        nearest = existing_ancestor(self.folder)
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} is not a writable folder. Make it one, or {self._way_out}.")
        if reason := self.conflict(names):
            raise InputError(f"{reason}, so it is never replaced. Move it away, or {self._way_out}.")

    def clear(self) -> None:
        """Deletes the unchanged files, and the record."""
        for name in self.unchanged():
            (self.folder / name).unlink()
        self.record.unlink(missing_ok=True)

    @contextmanager
    def writing(self, may_replace: bool = True) -> Iterator[Path]:
        """Yields an empty folder to fill. Its files then take the place of the earlier output, which a failure leaves
        as it was. If a file of the user's has got in the way meanwhile, both it and the new files are kept."""
        is_new = not self.folder.exists()
        with partial_path(self.folder.resolve() if is_new else self.record) as staged:
            staged.mkdir()
            yield staged
            files = sorted(path for path in staged.rglob("*") if path.is_file())
            for file in files:
                sync(file)
            made = {file.relative_to(staged).as_posix(): [_digest(file)] for file in files}
            if not self.folder.exists():
                self._write(made, staged / self.record.name)
                staged.rename(self.folder.resolve())
                return
            earlier = self.unchanged()
            reason = f"{self.folder} was written while woq worked" if earlier and not may_replace else None
            if reason := reason or self.conflict(made):
                instead = staged.rename(free_name(self.folder / "woq-result"))
                raise ChangedError(f"{reason}, and is kept. woq's result is in {instead}.")
            self._move_in(staged, made, earlier)

    def _move_in(self, staged: Path, made: dict[str, list[str]], earlier: list[str]) -> None:
        """Moves the staged files into the folder. Meanwhile the record lists the old and the new digests, so that woq
        still owns every file if the run is killed."""
        known = self._read()[1]
        self._write(made | {name: known[name] + made.get(name, []) for name in earlier}, self.record)
        for name in made:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(self.folder / name)
        for name in (name for name in earlier if name not in made):
            (self.folder / name).unlink()
        self._write(made, self.record)

    def _write(self, digests: Mapping[str, list[str]], path: Path) -> None:
        content = {"about": "woq replaces these files only while they have these digests.", "files": digests}
        write_text(path, json.dumps(content | {"key": self._owner.key, "label": self._owner.label}, indent=2) + "\n")

    def _read(self) -> tuple[Owner, dict[str, list[str]]]:
        """Returns the record's owner and its digests by file name. An absent or damaged record lists no files."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            with self.record.open("rb") as file:
                found = json.loads(file.read(MAX_RECORD_BYTES))
            digests = {name: list(map(str, known)) for name, known in found["files"].items()}
            return Owner(str(found["key"]), str(found["label"])), digests
        return self._owner, {}

    def _digest(self, name: str) -> str | None:
        """Returns None unless `name` is a regular file inside the folder, since a downloaded record is untrusted."""
        path = self.folder.resolve() / name
        with suppress(OSError, ValueError):
            if path.is_file() and path.resolve() == path and path.is_relative_to(self.folder.resolve()):
                return _digest(path)
        return None


def _is_empty_file(path: Path) -> bool:
    """An empty file, such as `mktemp` makes, can be replaced without loss."""
    return path.is_file() and not path.is_symlink() and not path.stat().st_size


def _digest(path: Path) -> str:
    """The digest of a text file ignores CRLF, since Git may convert line endings."""
    if path.suffix in BINARY_SUFFIXES:
        return _binary_digest(path, file_state(path))
    return xxhash.xxh3_128_hexdigest(path.read_bytes().replace(b"\r\n", b"\n"))


@functools.lru_cache(256)
def _binary_digest(path: Path, state: object) -> str:
    """`state` is only part of the cache's key, so that a large file is read once while it stays as it is."""
    return file_digest(path)
