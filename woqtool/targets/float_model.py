"""A float model, which torch runs in fp32."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from woqtool.base.cache import Cache, small_file_digests
from woqtool.base.errors import InputError
from woqtool.base.progress import notice_once
from woqtool.engines.choice import load_float_engine
from woqtool.engines.interface import Engine
from woqtool.locations.locate import locate
from woqtool.locations.model_files import Folder, ModelFiles
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.targets.interface import Engines, Shipment, Target
from woqtool.tokenization.interface import Tokenizer


class FloatTarget(Target):
    engines = Engines("a float model", "auto", ("auto", "native", "torch", "transformers"))

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.label = files.label
        self._fingerprint: str | None = None

    @cached_property
    def model(self) -> SourceModel:
        model = SourceModel(self.files)
        model.assets.note_fp32()
        return model

    def fingerprint(self, cache: Cache) -> str:
        """Returns the weights' fingerprint. While the files are unchanged it is cached, so no torch is imported."""
        if self._fingerprint is None:
            key = ["fingerprint", self.files.state, small_file_digests(self.files.small_files)]
            self._fingerprint = cache.value(key, lambda: self.model.fingerprint())
        return self._fingerprint

    def identity(self, cache: Cache) -> object:
        return [self.fingerprint(cache), small_file_digests(self.files.small_files)]

    def load(self, options: RuntimeOptions, batches_only: bool = False) -> Engine:
        return load_float_engine(self.model, options, batches_only)

    def tokenizer(self, options: RuntimeOptions) -> Tokenizer:
        return self.model.assets.tokenizer

    def source(self, model: str | Path | None = None, adapter: str | Path | None = None) -> "FloatTarget":
        if model is not None and Path(model).expanduser().is_file():
            raise InputError(f"--source must be a float model, and {model} is a checkpoint or another file.")
        return self if model is None else FloatTarget(locate(model))

    def shipment(self) -> Shipment:
        return shipment_of(self.files, self.files.all_files(), FloatTarget)

    def require_engine(self, options: RuntimeOptions) -> None:
        super().require_engine(options)
        if options.engine == "native":
            notice_once(f"{self.label} is a float model, which torch runs in fp32: --engine doesn't apply to it.")

    def require_unchanged(self) -> None:
        self.files.require_unchanged()


class _Shipped(Folder):
    def require_unchanged(self, *names: str) -> None:
        """Does nothing, since a node identifies these files by their content, and may drop them and get them again."""


def shipment_of(files: ModelFiles, names: Iterable[str], make: Callable[[ModelFiles], Target]) -> Shipment:
    return {name: files.path(name) for name in names}, partial(_reopen, make, files.label, files.identity)


def _reopen(make: Callable[[ModelFiles], Target], label: str, identity: dict[str, Any], folder: Path) -> Target:
    files = _Shipped(folder)
    files.label, files.identity = label, identity
    return make(files)
