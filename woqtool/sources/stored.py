"""The tensors in a model's weight files, known from their headers and read when they are asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from woqtool.locations.model_files import ModelFiles
from woqtool.sources.torch_file import read_torch_file
from woqtool.storage.safetensors import DTYPES, Extent, TensorSpec, read_header


class LazyTensor(Protocol):
    @property
    def spec(self) -> TensorSpec: ...

    @property
    def streams(self) -> bool:
        """Whether reading some of its rows costs less than reading all."""

    def read(self, rows: slice | None = None) -> NDArray[Any]: ...


Tensors = Mapping[str, LazyTensor]


@dataclass(frozen=True, eq=False)
class Fp32Tensor:
    """A LazyTensor whose values a function computes, as by decoding or merging."""

    shape: tuple[int, ...]
    read: Callable[..., NDArray[Any]]
    streams: bool = True

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(DTYPES["F32"], self.shape)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    location: ModelFiles
    file_name: str
    extent: Extent

    @property
    def spec(self) -> TensorSpec:
        return self.extent.spec

    @property
    def streams(self) -> bool:
        return self.extent.strides is None

    def read(self, rows: slice | None = None) -> NDArray[Any]:
        """Reads from the Hub if the file has not been fetched. Raises if a local file has changed."""
        try:
            with self.location.open(self.file_name) as file:
                return self.extent.read(file, rows)
        finally:
            if self.location.is_local(self.file_name):
                self.location.require_unchanged(self.file_name)


class WeightFiles:
    def __init__(self, location: ModelFiles, file_names: list[str]) -> None:
        self._location = location
        self.sizes: dict[str, int] = {}
        self.tensors: dict[str, StoredTensor] = {}  # by name on disk
        for name in file_names:
            label = f"{name} of {location.label}"
            with location.open(name) as file:
                self.sizes[name] = file.seek(0, 2)
                extents = read_header(file, label)[0] if name.endswith(".safetensors") else read_torch_file(file, label)
            self.tensors |= {key: StoredTensor(location, name, extent) for key, extent in extents.items()}

    @property
    def are_local(self) -> bool:
        return all(map(self._location.is_local, self.sizes))

    def download(self) -> None:
        if not self.are_local:
            self._location.fetch(self.sizes)
