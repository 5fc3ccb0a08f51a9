"""Carries out a plan, a few megabytes at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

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


def write_checkpoint(source: SourceModel, plan: Manifest, output: Path, runtime: Runtime) -> None:
    sites = source.structure.sites
    require_disk(output, plan.file_bytes, f"Writing {output}", "choose another disk with -o")
    largest = max([CHUNK_ELEMENTS, *(site.n * site.k for site in sites.values() if site.transposed)])
    require_memory(16 * largest, f"Quantizing {source.label}", "Close other programs.")
    layers = {sites[layer.name].weight: layer for layer in plan.layers}
    executor = runtime.executor()
    checksums: dict[str, str] = {}

    with atomic_write(output) as file:  # opened before the download, so that a bad path fails at once
        writer = CheckpointWriter(file, plan)
        source.download()
        source.check_ties()
        with progress("Quantizing", source.nbytes) as advance:

            def chunks(name: str) -> Iterator[NDArray[Any]]:
                checksum = xxhash.xxh3_64()
                for chunk in source.chunks(name):
                    checksum.update(as_bytes(chunk))
                    yield chunk
                    advance(chunk.nbytes)
                checksums[name] = checksum.hexdigest()

            for name in source.specs:
                if layer := layers.get(name):
                    runs = [np.concatenate(list(chunks(name))).T] if sites[layer.name].transposed else chunks(name)
                    for rows in runs:
                        weight = round_to_nearest(
                            name, rows, layer.scheme, plan.settings["sym_range"], runtime.isa, executor
                        )
                        writer.append_weight(layer.name, weight)
                else:
                    for rows in chunks(name):
                        if (
                            name in source.structure.parameters
                            and rows.dtype in FLOAT_NAMES
                            and not np.isfinite(to_float32(rows)).all()
                        ):
                            raise not_finite(name)
                        writer.append(name, rows)
        writer.finish(source.fingerprint(checksums))
