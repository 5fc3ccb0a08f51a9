"""Plans a checkpoint, and writes it without ever holding it whole in memory."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, BinaryIO, Self

import numpy as np
import xxhash

from woqtool.base.progress import progress
from woqtool.base.text import json_in
from woqtool.quant.grid import Arrays
from woqtool.quant.scheme import BITS
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.contents import Contents
from woqtool.storage.inventory import CHECKPOINT
from woqtool.storage.plan import UNKNOWN_FINGERPRINT, Matrix, Plan, Values
from woqtool.storage.safetensors import TensorSpec, TensorWriter, as_bytes, encode_header, matrix_runs

GROUP_SIZES = (128, 64, 32)
# Placeholders for the records that calibration adds to the header, at their greatest length.
LONGEST_SOLVED = {"error": 99999.9999, "values": "0" * 16}
LONGEST_FACTS = {"calibration_tokens": 2**25, "calibration_digest": "0" * 16, "self_samples": 2**24, "tune_by": "model"}


@dataclass(frozen=True, kw_only=True)
class CheckpointPlan(Plan):
    format = CHECKPOINT
    layers: Mapping[str, fmt.PackedLayer]
    blobs: Mapping[str, bytes]  # the embedded files, by the names of their tensors
    solved: Mapping[str, Any] = field(default_factory=dict)  # a record of each layer that a method has solved

    @property
    def format_version(self) -> int:
        return 2 if any(layer.permuted for layer in self.layers.values()) else 1

    @cached_property
    def file_bytes(self) -> int:
        return len(self._header()) + sum(spec.nbytes for spec in self._tensors().values())

    @property
    def most_bytes(self) -> int:
        solved = {} if self.settings["method"] == "rtn" else dict.fromkeys(self.layers, LONGEST_SOLVED)
        return replace(self, solved=solved, settings={**self.settings, **LONGEST_FACTS}).file_bytes

    @property
    def contents(self) -> Contents:
        resolved = cache(lambda name: json_in(self.blobs, fmt.RESOLVED + name))
        return Contents(list(self.layers.values()), self.used_floats, resolved)

    def choices(self, name: str) -> list[fmt.PackedLayer]:
        layer, symmetric = self.layers[name], self.settings["scheme"] == "sym"
        may_regroup = self.settings["group_size"] == "auto" and self.target_bytes is not None
        sizes = [size for size in GROUP_SIZES if layer.k % size == 0 and may_regroup] or [layer.grid.group_size]
        return [layer.with_scheme(bits=bits, group_size=size, symmetric=symmetric) for bits in BITS for size in sizes]

    def sharing_key(self, name: str) -> Hashable:
        return fmt.fused_family(name), self.layers[name].k

    def matrices(self) -> Iterator[Matrix]:
        for name, layer in self.layers.items():
            yield Matrix(name, layer.grid, [(name, rows) for rows in matrix_runs(layer.n, layer.k)])

    def calibrated(self, facts: Mapping[str, Any], solved: Mapping[str, Callable[[], dict[str, Any]]]) -> Self:
        return replace(super().calibrated(facts, solved), solved={name: record() for name, record in solved.items()})

    def write(self, file: BinaryIO, values: Values, description: str) -> None:
        specs = self._tensors()
        writer = TensorWriter(file, specs, len(self._header()))
        checksums = {name: xxhash.xxh3_64() for name in specs}

        def append(run: Arrays) -> None:
            for name, rows in run.items():
                writer.append(name, data := as_bytes(rows))
                checksums[name].update(data)

        with progress(description, self.file_bytes) as advance, ThreadPoolExecutor(1) as thread:
            appending = thread.submit(lambda: None)
            for run in self._runs(values):  # Each run is rounded while the one before it is written.
                appending.result()
                appending = thread.submit(append, run)
                advance(sum(rows.nbytes for rows in run.values()))
            appending.result()
        writer.finish(self._header({name: x.hexdigest() for name, x in checksums.items()}, values.fingerprint()))

    def _runs(self, values: Values) -> Iterator[Arrays]:
        """Yields the next rows of one or more of the file's tensors, by the tensor's name."""
        yield {name: np.frombuffer(data, np.uint8) for name, data in self.blobs.items()}
        yield {name + fmt.SHAPE: np.array([layer.n, layer.k], np.int64) for name, layer in self.layers.items()}
        for name in self.floats:
            yield from ({name: rows} for rows in values.floats(name))
        for name, layer in self.layers.items():
            for weight in values.quantized(layer):
                yield {name + suffix: array for suffix, array in fmt.stored_arrays(weight).items()}

    def _tensors(self) -> dict[str, TensorSpec]:
        specs = {name: spec for layer in self.layers.values() for name, spec in layer.tensors().items()}
        blobs = {name: TensorSpec(np.dtype(np.uint8), (len(data),)) for name, data in self.blobs.items()}
        return specs | dict(self.floats) | blobs

    def _header(self, checksums: Mapping[str, str] | None = None, fingerprint: str | None = None) -> bytes:
        """Returns the header, whose length doesn't depend on the arguments."""
        tensors, layers = self._tensors(), self.layers.values()
        metadata = {
            "format_version": self.format_version,
            "layers": {layer.name: layer.header_entry() for layer in layers},
            "shapes": {layer.name: [layer.n, layer.k] for layer in layers},
            "roles": {layer.name: layer.role for layer in layers if layer.role != "linear"},
            "ignored": sorted(self.ignored),
            "source": {**self.source, "fingerprint": fingerprint or UNKNOWN_FINGERPRINT},
            "settings": self.settings,
            "checksums": checksums or dict.fromkeys(tensors, "0" * 16),
        }
        if self.solved:
            metadata["solved"] = self.solved
        metadata[fmt.HEADER_CHECKSUM] = fmt.header_checksum(tensors, metadata)
        return encode_header(tensors, {fmt.METADATA_KEY: json.dumps(metadata, sort_keys=True, separators=(",", ":"))})
