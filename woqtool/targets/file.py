"""A model file as something to score and audit. A format adds only its engines and its auditor."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from woqtool.audit.finding import Audit, Diagnosis
from woqtool.base.cache import Cache
from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.formats.table import assess_all
from woqtool.quant.layer import bits_per_weight
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.model_file import ModelFile
from woqtool.targets.interface import Shipment
from woqtool.targets.quantized import Facts, Quantized

if TYPE_CHECKING:  # torch is slow to import.
    from woqtool.audit.auditor import Auditor
    from woqtool.sources.source import SourceModel


class FileTarget(Quantized):
    @classmethod
    @abstractmethod
    def at(cls, path: Path, is_watched: bool = True) -> Self:
        """A file in a cache is not watched for changes, since it is known by its content and other runs touch it."""

    @property
    @abstractmethod
    def file(self) -> ModelFile: ...

    @abstractmethod
    def _auditor(self, source: "SourceModel", options: RuntimeOptions) -> "Auditor": ...

    @property
    def origin(self) -> Mapping[str, Any]:
        return self.file.source

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.file.settings

    def identity(self, cache: Cache) -> str:
        return self.file.identity

    def facts(self, cache: Cache) -> Facts:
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

    def audit(self, source: "SourceModel", options: RuntimeOptions) -> Audit:
        return self._auditor(source, options).audit()

    def diagnose(self, source: "SourceModel", options: RuntimeOptions) -> Diagnosis:
        return self._auditor(source, options).diagnose(partial(self.load, options))

    def error_profile(self, source: "SourceModel") -> dict[str, float]:
        return self._auditor(source, RuntimeOptions()).error_profile()

    def shipment(self) -> Shipment:
        paths = {path.name: path for path in self.file.paths().values()}
        return paths, partial(_reopen, type(self), next(iter(paths)))

    def require_unchanged(self) -> None:
        self.file.require_unchanged()


def _reopen(kind: type[FileTarget], name: str, folder: Path) -> FileTarget:
    return kind.at(folder / name, is_watched=False)
