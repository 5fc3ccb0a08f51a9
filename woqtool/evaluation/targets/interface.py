"""Whatever is scored. Naming one is quick; loading it is a step of its own."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from woqtool.cache import Cache, small_file_digests
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.interface import Engine, Tokenizer
from woqtool.engine.tokenizer import RESOLVED_TOKENIZER, EmbeddedTokenizer
from woqtool.errors import InputError
from woqtool.models.engines import load_checkpoint_engine, load_float_engine
from woqtool.models.locate import locate, locate_source
from woqtool.models.model_files import Folder, ModelFiles
from woqtool.runtime.options import RuntimeOptions

if TYPE_CHECKING:
    from woqtool.models.source import SourceModel


@runtime_checkable
class Target(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def checkpoint(self) -> Checkpoint | None:
        """Its stored weights, if it has any that woq can look into."""

    def identity(self, cache: Cache) -> object:
        """For the cache: all about it that decides a score."""

    def load(self, options: RuntimeOptions) -> Engine: ...

    def tokenizer(self) -> Tokenizer:
        """Without loading an engine."""

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> "FloatTarget":
        """The float model that it is compared with: the one given, or else the one that it names."""

    def shipment(self) -> tuple[Mapping[str, Path], Callable[[Path], "Target"]]:
        """Its files by name, and what opens it again on another machine from a folder of them."""

    def require_unchanged(self) -> None: ...


def open_target(model: str | Path, adapter: str | Path | None = None) -> Target:
    """`adapter` belongs to a float model. A checkpoint has its own merged already."""
    path = Path(model).expanduser()
    if path.is_file() or (path.suffix.lower() == ".safetensors" and not path.is_dir()):
        return CheckpointTarget(path)
    return FloatTarget(locate(model, adapter=adapter))


class CheckpointTarget:
    def __init__(self, path: Path) -> None:
        self.checkpoint: Checkpoint = Checkpoint(path)
        self.path, self.label = path, str(path)

    def identity(self, cache: Cache) -> str:
        return self.checkpoint.identity

    def load(self, options: RuntimeOptions) -> Engine:
        return load_checkpoint_engine(self.checkpoint, options)

    def tokenizer(self) -> Tokenizer:
        if RESOLVED_TOKENIZER in self.checkpoint.extents:
            return EmbeddedTokenizer(self.checkpoint)
        from woqtool.models.assets import Assets

        return Assets(self.checkpoint.files(), self.label).tokenizer

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> "FloatTarget":
        from woqtool.models.source import require_source

        source = FloatTarget(locate_source(self.checkpoint, model, adapter))
        require_source(self.checkpoint, source.model)
        return source

    def shipment(self) -> tuple[Mapping[str, Path], Callable[[Path], Target]]:
        return {self.path.name: self.path}, partial(_checkpoint_in, self.path.name)

    def require_unchanged(self) -> None:
        self.checkpoint.require_unchanged()


class FloatTarget:
    checkpoint = None

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.label = files.label
        self._fingerprint: str | None = None

    @cached_property
    def model(self) -> "SourceModel":
        from woqtool.models.source import SourceModel

        return SourceModel(self.files)

    def fingerprint(self, cache: Cache) -> str:
        """While its files stay as they are, this needs neither them nor torch."""
        if self._fingerprint is None:
            key = ["fingerprint", self.files.state, small_file_digests(self.files.small_files)]
            self._fingerprint = cache.value(key, lambda: self.model.fingerprint())
        return self._fingerprint

    def identity(self, cache: Cache) -> object:
        return [self.fingerprint(cache), small_file_digests(self.files.small_files)]

    def load(self, options: RuntimeOptions, batches_only: bool = False) -> Engine:
        return load_float_engine(self.model, options, batches_only)

    def tokenizer(self) -> Tokenizer:
        return self.model.assets.tokenizer

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> "FloatTarget":
        source = self if model is None else open_target(model)
        if not isinstance(source, FloatTarget):
            raise InputError(f"--source must be a float model, and {model} is a checkpoint.")
        return source

    def shipment(self) -> tuple[Mapping[str, Path], Callable[[Path], Target]]:
        paths = {name: self.files.path(name) for name in self.files.all_files()}
        return paths, partial(_float_model_in, self.label, self.files.identity)

    def require_unchanged(self) -> None:
        self.files.require_unchanged()


class _Shipped(Folder):
    def require_unchanged(self, *names: str) -> None:
        """These files are known by their content, and may be dropped and sent again."""


def _checkpoint_in(name: str, folder: Path) -> Target:
    return CheckpointTarget(folder / name)


def _float_model_in(label: str, identity: dict[str, Any], folder: Path) -> Target:
    files = _Shipped(folder)
    files.label, files.identity = label, identity
    return FloatTarget(files)
