"""A model file that is yet to be written: what becomes of each tensor, and the file's exact size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, NamedTuple, Protocol, Self

from numpy.typing import NDArray

from woqtool.quant.grid import Grid, Rows
from woqtool.quant.layer import Layer
from woqtool.storage.inventory import Inventory
from woqtool.storage.safetensors import TensorSpec

UNKNOWN_FINGERPRINT = "0" * 32


class Values(Protocol):
    """Supplies the values that a plan writes: from a float model, from a checkpoint or from another quantizer."""

    def floats(self, name: str) -> Iterable[NDArray[Any]]:
        """Yields a tensor of the plan's `floats` in runs of rows."""

    def quantized(self, layer: Any, rows: Rows | None = None) -> Iterable[Any]:
        """Yields weights on the layer's grid: the given rows, or else all rows in runs of a multiple of 32."""

    def fingerprint(self) -> str | None:
        """Returns the float model's fingerprint, if that is known. It is asked for after the last tensor."""


class Matrix(NamedTuple):
    """A matrix that the file stores on one grid, and whose rounding error is checked as a whole."""

    name: str
    grid: Grid
    pieces: Sequence[tuple[str, Rows]]  # each is a module's name, and some of that module's rows


@dataclass(frozen=True, kw_only=True)
class Plan(Inventory, ABC):
    layers: Mapping[str, Layer]
    floats: Mapping[str, TensorSpec]
    ignored: Sequence[str] = ()
    source: Mapping[str, Any]  # without the fingerprint
    settings: Mapping[str, Any]
    target_bytes: int | None = None  # the size that the layers' grids are chosen to fill

    @property
    def most_bytes(self) -> int:
        """An upper bound on the file's size, once calibration has added its records to the header."""
        return self.file_bytes

    @abstractmethod
    def choices(self, name: str) -> Sequence[Layer]:
        """Returns the layer on each of the grids that this format could store it on."""

    @abstractmethod
    def sharing_key(self, name: str) -> Hashable:
        """Returns a value that is equal for the layers that must have the same grid."""

    @abstractmethod
    def matrices(self) -> Iterator[Matrix]:
        """Yields every matrix whose values the file rounds, to codes or to narrower floats."""

    @abstractmethod
    def write(self, file: BinaryIO, values: Values, description: str) -> None:
        """Writes the file a few megabytes at a time. `description` labels the progress bar."""

    def with_layers(self, layers: Iterable[Layer]) -> Self:
        return replace(self, layers={**self.layers, **{layer.name: layer for layer in layers}})

    def calibrated(self, facts: Mapping[str, Any], solved: Mapping[str, Callable[[], dict[str, Any]]]) -> Self:
        """Returns the plan as calibration carried it out, with `facts` added to the settings. `solved` has a function
        that makes the record of each solved layer. All other layers were rounded to nearest."""
        plain = [replace(layer, method="rtn") for name, layer in self.layers.items() if name not in solved]
        return replace(self.with_layers(plain), settings={**self.settings, **facts})
