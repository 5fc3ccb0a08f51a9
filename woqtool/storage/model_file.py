"""A finished model file: woq's own checkpoint, or anybody's GGUF."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import xxhash

from woqtool.base.errors import DamagedFileError
from woqtool.base.files import file_state
from woqtool.base.text import some_of
from woqtool.storage.inventory import Inventory

HASH_CHUNK_BYTES = 1 << 24


class ModelFile(Inventory, ABC):
    """A file whose header has been validated. Its `source` has the key "imported" unless woq quantized the file."""

    label: str  # the name that messages give the file
    forces_bos = False  # whether the format's own runtime starts a chat with BOS, even if the template writes none

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of everything that determines the model's outputs. Reports identify a file by this hash."""

    @property
    def identity(self) -> str:
        """A hash for cache keys. Beyond `digest`, it covers whatever affects how the file is read and audited."""
        return self.digest

    @property
    @abstractmethod
    def unrecorded_layers(self) -> int:
        """The number of layers whose exact values woq didn't record, and in which an audit sees only large faults."""

    @abstractmethod
    def paths(self) -> dict[str, Path]:
        """Returns each part's local path by name, downloading it if necessary. The first part is the one to open."""

    def state(self) -> dict[str, object]:
        """Returns each part's size, inode and times by its real path. They show a change without reading the file."""
        found: dict[str, object] = {str(path.resolve()): file_state(path) for path in self.paths().values()}
        self.require_unchanged()
        return found

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The names by which a server's client may ask for the model, with the usual one first."""

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """Returns the model's own settings for generation, in the form of generation_config.json."""

    @abstractmethod
    def chat_files(self) -> dict[str, bytes]:
        """Returns the files of a model's folder that hold its chat templates and its response template."""

    @abstractmethod
    def details(self) -> dict[str, Any]:
        """Returns what `woq inspect` reports beside the summary."""

    @abstractmethod
    def changed_tensors(self) -> list[str]:
        """Reads the whole file, and returns the tensors that fail woq's checksums, if it has any."""

    def damaged_tensors(self) -> list[str]:
        """Returns the tensors that `woq inspect --verify` finds damaged."""
        return self.changed_tensors()

    @abstractmethod
    def require_unchanged(self) -> None:
        """Raises if the file has been replaced or changed since it was opened."""

    def verify(self) -> None:
        if changed := self.changed_tensors():
            raise self._damaged(f"the checksum fails for {some_of(changed)}")

    def _damaged(self, what: str) -> DamagedFileError:
        return DamagedFileError(f"{self.label} is damaged: {what}. Copy it again, or quantize the model again.")


def checksum_of(file: IO[bytes], offset: int, nbytes: int, advance: Callable[[float], None]) -> str:
    """`advance` is called with the size of each piece that is read, for a progress bar."""
    checksum = xxhash.xxh3_64()
    file.seek(offset)
    for start in range(0, nbytes, HASH_CHUNK_BYTES):
        checksum.update(piece := file.read(min(HASH_CHUNK_BYTES, nbytes - start)))
        advance(len(piece))
    return checksum.hexdigest()
