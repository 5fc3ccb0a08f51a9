"""Writes a checkpoint piece by piece, so that it is never whole in memory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.quant.weight import QuantizedWeight
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.safetensors import TensorSpec, TensorWriter, as_bytes, encode_header

FINGERPRINT_DIGITS = 32


@dataclass(frozen=True)
class CheckpointPlan:
    """All that is known of a checkpoint before its weights are: enough to give its exact size."""

    layers: Sequence[fmt.PackedLayer]
    floats: Mapping[str, TensorSpec]  # stored as in the source
    ignored: Sequence[str]  # those of `floats` that are no part of the model
    blobs: Mapping[str, bytes]  # embedded files, by tensor name
    source: Mapping[str, Any]  # without the fingerprint
    settings: Mapping[str, Any]
    solved: Mapping[str, Any] = field(default_factory=dict)  # by layer, once a method has run

    @property
    def format_version(self) -> int:
        return 2 if any(layer.permuted for layer in self.layers) else 1

    def tensors(self) -> dict[str, TensorSpec]:
        specs = {name: spec for layer in self.layers for name, spec in layer.tensors().items()}
        blobs = {name: TensorSpec(np.dtype(np.uint8), (len(data),)) for name, data in self.blobs.items()}
        return specs | dict(self.floats) | blobs

    def header(self, checksums: Mapping[str, str] | None = None, fingerprint: str | None = None) -> bytes:
        """Its length doesn't depend on the arguments."""
        tensors = self.tensors()
        metadata = {
            "format_version": self.format_version,
            "layers": {layer.name: layer.metadata() for layer in self.layers},
            "shapes": {layer.name: [layer.n, layer.k] for layer in self.layers},
            "roles": {layer.name: layer.role for layer in self.layers if layer.role != "linear"},
            "ignored": sorted(self.ignored),
            "source": {**self.source, "fingerprint": fingerprint or "0" * FINGERPRINT_DIGITS},
            "settings": self.settings,
            "checksums": checksums or dict.fromkeys(tensors, "0" * 16),
        }
        if self.solved:
            metadata["solved"] = self.solved
        metadata[fmt.HEADER_CHECKSUM] = fmt.header_checksum(tensors, metadata)
        text = json.dumps(metadata, sort_keys=True, separators=(",", ":"))
        return encode_header(tensors, {fmt.METADATA_KEY: text})

    @property
    def file_bytes(self) -> int:
        return len(self.header()) + sum(spec.nbytes for spec in self.tensors().values())


class CheckpointWriter:
    """A TensorWriter that sums what it writes. The header goes in last."""

    def __init__(self, file: BinaryIO, manifest: CheckpointPlan) -> None:
        self._manifest = manifest
        specs = manifest.tensors()
        self._tensors = TensorWriter(file, specs, len(manifest.header()))
        self._hashes = {name: xxhash.xxh3_64() for name in specs}
        for name, data in manifest.blobs.items():
            self.append(name, np.frombuffer(data, np.uint8))
        for layer in manifest.layers:
            self.append(layer.name + fmt.SHAPE, np.array([layer.n, layer.k], np.int64))

    def append(self, name: str, rows: NDArray[Any]) -> None:
        self._tensors.append(name, data := as_bytes(rows))
        self._hashes[name].update(data)

    def append_weight(self, name: str, rows: QuantizedWeight) -> None:
        """Every call for a layer but its last must bring a multiple of 32 rows."""
        for suffix, array in fmt.stored_arrays(rows).items():
            self.append(name + suffix, array)

    def finish(self, fingerprint: str | None) -> None:
        """Without a fingerprint, the file gets one of zeros: its float model is unknown."""
        checksums = {name: checksum.hexdigest() for name, checksum in self._hashes.items()}
        self._tensors.finish(self._manifest.header(checksums, fingerprint))
