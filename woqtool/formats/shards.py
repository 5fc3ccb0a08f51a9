"""Writes tensors as transformers' safetensors shards, without ever holding one whole."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from woqtool.base.progress import progress
from woqtool.base.text import to_json
from woqtool.storage.safetensors import TensorSpec, TensorWriter, as_bytes, encode_header

SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Bundle:
    """Tensors that stay in one shard. `pieces` yields (name, rows), with each tensor's rows in order."""

    specs: dict[str, TensorSpec]
    pieces: Callable[[], Iterable[tuple[str, NDArray[Any]]]]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in self.specs.values())


def write_shards(bundles: Sequence[Bundle], folder: Path) -> None:
    shards: list[list[Bundle]] = []
    room = 0
    for bundle in bundles:
        if bundle.nbytes > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(bundle)
        room -= bundle.nbytes
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    total = sum(bundle.nbytes for bundle in bundles)
    with progress("Exporting", total) as advance:
        for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            _write_shard(shard, folder / name, advance)
    if len(shards) > 1:
        places = {key: name for name, shard in zip(names, shards, strict=True) for b in shard for key in b.specs}
        index = to_json({"metadata": {"total_size": total}, "weight_map": places})
        (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")


def _write_shard(bundles: Sequence[Bundle], path: Path, advance: Callable[[float], None]) -> None:
    specs = {name: spec for bundle in bundles for name, spec in bundle.specs.items()}
    header = encode_header(specs, {"format": "pt"})
    with path.open("wb") as file:
        writer = TensorWriter(file, specs, len(header))
        for bundle in bundles:
            for name, rows in bundle.pieces():
                writer.append(name, as_bytes(rows))
            advance(bundle.nbytes)
        writer.finish(header)
