"""A long run's folder: the finished work that a later run resumes from, and activations that memory can't hold."""

import copy
import json
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from woqtool.base import checksummed
from woqtool.base.errors import MachineError
from woqtool.base.progress import notice_once
from woqtool.quant.grid import Weight
from woqtool.quant.layer import Layer
from woqtool.storage.safetensors import as_bytes

T = TypeVar("T")


class Workspace:
    def __init__(self, folder: Path, memory: int, device_memory: int = 0) -> None:
        """`memory` and `device_memory` cap the bytes of activations on the host and a GPU. They change no result."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._room = {"host": memory, "device": device_memory}
        self.stores: weakref.WeakSet[Store] = weakref.WeakSet()
        self._prefix = ""

    def part(self, name: str) -> "Workspace":
        """Returns a workspace with entries of its own, in the same folder and within the same caps."""
        part = copy.copy(self)
        part._prefix = f"{self._prefix}{name}: "
        return part

    def save(self, name: str, **arrays: NDArray[Any]) -> None:
        checksummed.write_arrays(self._path(name), arrays)

    def save_value(self, name: str, value: Any) -> None:
        checksummed.write(self._path(name), json.dumps(value).encode())

    def save_weight(self, name: str, weight: Weight) -> None:
        self.save(name, **weight.arrays())

    def has(self, name: str) -> bool:
        """Whether the entry exists and is undamaged."""
        intact = checksummed.read(self._path(name)) is not None
        if not intact and self._path(name).exists():
            notice_once("Some of the saved work is damaged, so that part is done again.")
        return intact

    def load(self, name: str) -> dict[str, NDArray[Any]]:
        return self._found(checksummed.read_arrays(self._path(name)))

    def load_value(self, name: str) -> Any:
        return json.loads(self._found(checksummed.read(self._path(name))))

    def weight_reader(self, name: str, layer: Layer) -> Callable[[], Weight]:
        return lambda: layer.grid.weight(self.load(name), layer.k)

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def has_room(self, value: Tensor) -> bool:
        """Whether the budget of the tensor's present device has room for it. If not, tells the user."""
        place = _place(value)
        if sum(store.resident_bytes[place] for store in self.stores) + value.nbytes <= self._room[place]:
            return True
        if value.is_cpu:
            notice_once(f"The activations don't fit in memory, so some go to disk, in {self.folder}.")
        else:
            notice_once("The activations don't fit on the device, so some go to the host's memory.")
        return False

    def _found(self, saved: T | None) -> T:
        if saved is None:
            raise MachineError(f"Saved work in {self.folder} was lost or damaged. Run the same command again.")
        return saved

    def _path(self, name: str) -> Path:
        return self.folder / xxhash.xxh3_128_hexdigest(f"{self._prefix}{name}".encode())


def _place(value: Tensor) -> str:
    return "host" if value.is_cpu else "device"


class Store:
    """Tensors by key: on their device while there is room, then on the host, and then in a temporary file.

    Without a workspace, every tensor stays in memory."""

    def __init__(self, workspace: Workspace | None, on_disk: bool = False) -> None:
        if workspace:
            workspace.stores.add(self)
        self._workspace = workspace
        self._on_disk = on_disk
        self._resident: dict[object, Tensor] = {}
        self._spilled: dict[object, tuple[int, torch.dtype, torch.Size]] = {}  # offset, type and shape
        self._file: IO[bytes] | None = None
        self.resident_bytes: Counter[str] = Counter()

    def __setitem__(self, key: object, value: Tensor) -> None:
        value, workspace = value.detach().contiguous(), self._workspace
        may_stay = key not in self._spilled and not self._on_disk
        if (old := self._resident.pop(key, None)) is not None:
            self.resident_bytes[_place(old)] -= old.nbytes
        if workspace and not value.is_cpu and not (may_stay and workspace.has_room(value)):
            value = value.cpu()
        if not workspace or (may_stay and workspace.has_room(value)):
            self._resident[key] = value
            self.resident_bytes[_place(value)] += value.nbytes
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=workspace.folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        place = self._spilled.get(key)
        form = (value.dtype, value.shape)
        offset = self._file.seek(place[0]) if place and place[1:] == form else self._file.seek(0, 2)
        self._file.write(as_bytes(value.numpy()))
        self._spilled[key] = (offset, *form)

    def get(self, key: object, device: torch.device) -> Tensor:
        """Returns a tensor that the caller must not change in place."""
        if key in self._resident:
            return self._resident[key].to(device)
        offset, dtype, shape = self._spilled[key]
        file: Any = self._file
        value = torch.empty(shape, dtype=dtype)  # torch aligns it as it does the resident tensors.
        file.seek(offset)
        file.readinto(as_bytes(value.numpy()))
        return value.to(device)

    def get_batch(self, keys: list[int], device: torch.device) -> Tensor:
        parts = [self.get(key, device) for key in keys]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def set_batch(self, keys: list[int], values: Tensor) -> None:
        for key, value in zip(keys, values.split(1), strict=True):
            self[key] = value
