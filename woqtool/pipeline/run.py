"""Writes a plan's file, a few megabytes at a time."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.checkpoint.container import as_bytes
from woqtool.checkpoint.writer import CheckpointWriter, Manifest
from woqtool.engine.hardware import require_memory
from woqtool.engine.runtime import Runtime
from woqtool.files import atomic_write, require_disk
from woqtool.models.source import CHUNK_ELEMENTS, SourceModel
from woqtool.progress import progress
from woqtool.quant.floats import FLOAT_NAMES, to_float32
from woqtool.quant.rounding import not_finite, round_to_nearest
from woqtool.quant.weight import QuantizedWeight

Solved = Mapping[str, Callable[[], QuantizedWeight]]


def require_room(source: SourceModel, plan: Manifest, output: Path) -> None:
    require_disk(output, plan.file_bytes, f"Writing {output}", "choose another disk with -o")
    largest = max([CHUNK_ELEMENTS, *(site.n * site.k for site in source.structure.sites.values() if site.transposed)])
    require_memory(16 * largest, f"Quantizing {source.label}", "Close other programs.")


def write_checkpoint(
    source: SourceModel, plan: Manifest, output: Path, runtime: Runtime, solved: Solved | None = None
) -> None:
    """Layers that are not among `solved` are rounded plainly."""
    require_room(source, plan, output)
    with atomic_write(output) as file:  # opened before the download, so that a bad path fails at once
        _write(source, plan, file, runtime, solved or {}, "Writing" if solved else "Quantizing")


def rehearse(source: SourceModel, plan: Manifest, runtime: Runtime) -> str:
    """Finds any fault of the source before the long work does. Returns the source's fingerprint."""
    with Path(os.devnull).open("wb") as nowhere:
        return _write(source, plan, nowhere, runtime, {}, f"Checking {source.label}")


def _write(
    source: SourceModel, plan: Manifest, file: BinaryIO, runtime: Runtime, solved: Solved, description: str
) -> str:
    sites = source.structure.sites
    layers = {sites[layer.name].weight: layer for layer in plan.layers}
    executor = runtime.executor()
    checksums: dict[str, str] = {}
    writer = CheckpointWriter(file, plan)
    source.download()
    source.check_ties()
    with progress(description, source.nbytes) as advance:

        def chunks(name: str) -> Iterator[NDArray[Any]]:
            checksum = xxhash.xxh3_64()
            for chunk in source.chunks(name):
                checksum.update(as_bytes(chunk))
                yield chunk
                advance(chunk.nbytes)
            checksums[name] = checksum.hexdigest()

        for name in source.specs:
            layer = layers.get(name)
            if layer is None:
                for rows in chunks(name):
                    is_weight = name in source.structure.parameters and rows.dtype in FLOAT_NAMES
                    if is_weight and not np.isfinite(to_float32(rows)).all():
                        raise not_finite(name)
                    writer.append(name, rows)
            elif layer.name in solved:
                for _ in chunks(name):  # for the fingerprint
                    pass
                writer.append_weight(layer.name, solved[layer.name]())
            else:
                for rows in [np.concatenate(list(chunks(name))).T] if sites[layer.name].transposed else chunks(name):
                    weight = round_to_nearest(name, rows, layer.scheme, plan.settings["sym_range"], runtime.isa, executor)
                    writer.append_weight(layer.name, weight)
    fingerprint = source.fingerprint(checksums)
    writer.finish(fingerprint)
    return fingerprint
