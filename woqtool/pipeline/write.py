"""Writes planned files from a float model, a few megabytes at a time."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.base.files import atomic_write, require_disk
from woqtool.methods.table import Solution
from woqtool.pipeline.scale_range import require_no_underflow
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.quant.floats import FLOAT_NAMES, to_float32
from woqtool.quant.gguf.codecs import Mxfp4Blocks
from woqtool.quant.gguf.table import MXFP4
from woqtool.quant.grid import Rows, Weight, not_finite
from woqtool.quant.layer import Layer
from woqtool.runtime.hardware import require_memory
from woqtool.runtime.options import Runtime
from woqtool.sources.mxfp4 import Mxfp4Stack
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.storage.plan import Plan
from woqtool.storage.safetensors import CHUNK_ELEMENTS, as_bytes, matrix_runs


@dataclass(frozen=True)
class PlannedFile:
    settings: QuantizeSettings
    plan: Plan
    output: Path
    solved: Solution = field(default_factory=dict)  # The other layers are rounded plainly.


def source_record(source: SourceModel) -> dict[str, Any]:
    """Returns what a file records of its float model, apart from the fingerprint."""
    return source.location.identity | source.location.licence() | {"class": source.assets.class_name}


def require_room(source: SourceModel, file_bytes: int, output: Path) -> None:
    require_disk(output, file_bytes, f"Writing {output}", "choose another disk with -o")
    largest = max([CHUNK_ELEMENTS, *(site.n * site.k for site in source.structure.sites.values() if site.read_whole)])
    require_memory(16 * largest, f"Quantizing {source.label}", "Close other programs.")


def write_files(source: SourceModel, files: Sequence[PlannedFile], runtime: Runtime, force: bool = True) -> None:
    """Writes each plan's file. None appears until all are written, so a run that is killed can be run again."""
    require_room(source, sum(file.plan.file_bytes for file in files), files[0].output)
    with ExitStack() as writing:  # They are opened before the download, so that a bad path fails at once.
        opened = [writing.enter_context(atomic_write(file.output, force)) for file in files]
        source.download()
        for file in files:
            if not file.solved:  # A method's run has checked this at its start.
                require_no_underflow(source, file.plan, runtime)
        for file, stream in zip(files, opened, strict=True):
            description = "Writing" if file.solved else "Quantizing"
            description += f" {file.settings.gguf_type}" if files[1:] else ""
            file.plan.write(stream, SourceValues(source, runtime, file.solved), description)
            stream.flush()
            os.fsync(stream.fileno())  # The renames then follow each other at once.


class SourceValues:
    """A float model's values for a plan."""

    def __init__(self, source: SourceModel, runtime: Runtime, solved: Solution) -> None:
        self._source, self._isa, self._team, self._solved = source, runtime.isa, runtime.team(), solved
        self._read_solved = lru_cache(1)(lambda name: solved[name]())
        self._stacks: dict[
            str, xxhash.xxh3_64
        ] = {}  # These checksums spare the fingerprint a second pass over experts.

    def floats(self, name: str) -> Iterator[NDArray[Any]]:
        is_weight = name in self._source.structure.parameters
        for rows in self._source.chunks(name):
            if is_weight and rows.dtype in FLOAT_NAMES and not np.isfinite(to_float32(rows)).all():
                raise not_finite(name)
            yield rows

    def quantized(self, layer: Layer, rows: Rows | None = None) -> Iterator[Weight | Mxfp4Blocks]:
        site = self._source.site(layer.name)
        runs = matrix_runs(layer.n, layer.k) if rows is None else [rows]
        if layer.name in self._solved:
            return map(self._read_solved(layer.name).rows, runs)
        if layer.grid == MXFP4 and isinstance(stack := self._source.tensors[site.weight], Mxfp4Stack):
            codes, exponents = stack.stored(site.expert or 0)
            return (Mxfp4Blocks(codes[run], exponents[run]) for run in runs)
        name = site.weight if site.expert is None else site.name
        values = self._matrix(site) if rows is None else [self._source.matrix(site)[rows]]
        return (layer.grid.round(name, run, self._isa, self._team) for run in values)

    def fingerprint(self) -> str:
        fingerprint = self._source.fingerprint({name: checksum.hexdigest() for name, checksum in self._stacks.items()})
        self._source.location.require_unchanged()
        return fingerprint

    def _matrix(self, site: Site) -> Iterable[NDArray[Any]]:
        """Returns a module's weight as [n, k], in runs of rows."""
        if site.expert is None:
            chunks = self._source.chunks(site.weight)
            return [np.concatenate(list(chunks)).T] if site.transposed else chunks
        values = self._source.matrix(site)
        if not self._solved:  # Without solved layers, all of a stack's experts pass through here, in order.
            checksum = self._stacks.setdefault(site.weight, xxhash.xxh3_64())
            checksum.update(as_bytes(values.T if site.transposed else values))
        return [values]
