"""A model file as something to score and audit. A format adds only its engines and its auditor."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from woqtool.audit.finding import Audit, Diagnosis
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.formats.table import assess_all
from woqtool.quant.layer import bits_per_weight
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.source import SourceModel
from woqtool.storage.model_file import ModelFile
from woqtool.targets.interface import Shipment
from woqtool.targets.quantized import Facts, Quantized

if TYPE_CHECKING:  # torch is slow to import.
    from woqtool.audit.auditor import Auditor

File = TypeVar("File", bound=ModelFile)


class FileTarget(Quantized, Generic[File]):
    def __init__(self, label: str, file: File | Callable[[], File]) -> None:
        """A file on the Hub is given as a function, and is opened only when it is needed."""
        self.label, self._file = label, file
        self.settings = file.settings if isinstance(file, ModelFile) else {}

    @cached_property
    def file(self) -> File:
        return self._file() if callable(self._file) else self._file

    @classmethod
    @abstractmethod
    def at(cls, path: Path, is_watched: bool = True) -> Self:
        """Opens a local file. A cached file isn't `is_watched`: its content identifies it, and other runs touch it."""

    @abstractmethod
    def _auditor(self, source: SourceModel, options: RuntimeOptions) -> "Auditor": ...

    @property
    def origin(self) -> Mapping[str, Any]:
        return self.file.source

    def identity(self, cache: Cache) -> str:
        return self.file.identity

    def facts(self) -> Facts:
        file = self.file
        return Facts(file.digest, file.file_bytes, bits_per_weight(file.layers.values()), file.unrecorded_layers)

    def inspect(self, verify: bool) -> dict[str, Any]:
        details = {"format": self.file.format.name, **self.file.summary(), **self.file.details(), "exports": {}}
        if verify:
            details["damaged"] = self._damaged_tensors()
        try:
            details["exports"] = {} if details.get("damaged") else assess_all(self.file.contents)
        except InputError as error:  # The rest of the summary still helps.
            notice(f"Exports can't be assessed: {error}")
        return details

    def _damaged_tensors(self) -> list[str]:
        return self.file.damaged_tensors()

    def verify(self) -> None:
        self.file.verify()

    def audit(self, source: SourceModel, options: RuntimeOptions) -> Audit:
        return self._auditor(source, options).audit()

    def diagnose(self, source: SourceModel, options: RuntimeOptions) -> Diagnosis:
        return self._auditor(source, options).diagnose(partial(self.load, options))

    def error_profile(self, source: SourceModel) -> dict[str, float]:
        return self._auditor(source, RuntimeOptions()).error_profile()

    def shipment(self) -> Shipment:
        paths = {path.name: path for path in self.file.paths().values()}
        return paths, partial(_reopen, type(self), next(iter(paths)))

    def require_unchanged(self) -> None:
        if not callable(self._file) or "file" in vars(self):  # A file that was never opened can't have changed.
            self.file.require_unchanged()


def _reopen(kind: type[FileTarget[File]], name: str, folder: Path) -> FileTarget[File]:
    return kind.at(folder / name, is_watched=False)
