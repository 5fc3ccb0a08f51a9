"""Writes a plan's file, a few megabytes at a time."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.base.files import atomic_write, require_disk
from woqtool.base.progress import progress
from woqtool.pipeline.scale_range import require_no_underflow
from woqtool.quant.floats import FLOAT_NAMES, to_float32
from woqtool.quant.rounding import not_finite, round_to_nearest
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime.hardware import require_memory
from woqtool.runtime.options import Runtime
from woqtool.sources.site import Site
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.plan import CheckpointPlan, CheckpointWriter
from woqtool.storage.safetensors import CHUNK_ELEMENTS, as_bytes

if TYPE_CHECKING:  # torch and the gguf package are slow to import
    from woqtool.calibration.job import Solution
    from woqtool.pipeline.gguf_plan import GgufPlan

    AnyPlan = CheckpointPlan | GgufPlan


def require_room(source: SourceModel, plan: "AnyPlan", output: Path) -> None:
    require_disk(output, plan.file_bytes, f"Writing {output}", "choose another disk with -o")
    largest = max([CHUNK_ELEMENTS, *(site.n * site.k for site in source.structure.sites.values() if site.read_whole)])
    require_memory(16 * largest, f"Quantizing {source.label}", "Close other programs.")


def write_file(
    source: SourceModel,
    plan: "AnyPlan",
    output: Path,
    runtime: Runtime,
    force: bool = True,
    solved: "Solution | None" = None,
) -> None:
    """Layers that are not among `solved` are rounded plainly."""
    require_room(source, plan, output)
    if not isinstance(plan, CheckpointPlan):
        from woqtool.pipeline.gguf_plan import write_gguf

        write_gguf(source, plan, output, runtime, force, solved or {})
        return
    with atomic_write(output, force) as file:  # opened before the download, so that a bad path fails at once
        if not solved:  # A method's run has checked this at its start.
            require_no_underflow(source, plan, runtime)
        _write(source, plan, file, runtime, solved or {}, "Writing" if solved else "Quantizing")


def rehearse(source: SourceModel, plan: "AnyPlan", runtime: Runtime) -> str:
    """Finds any fault of the source before the long work does. Returns the source's fingerprint."""
    with Path(os.devnull).open("wb") as nowhere:
        manifest = plan if isinstance(plan, CheckpointPlan) else plan.base
        fingerprint = _write(source, manifest, nowhere, runtime, {}, f"Checking {source.label}")
    if not isinstance(plan, CheckpointPlan):
        from woqtool.pipeline.gguf_range import require_no_gguf_overflow

        require_no_gguf_overflow(source, plan)
    return fingerprint


@contextmanager
def _in_background() -> Iterator[Callable[..., None]]:
    """Gives a function that starts a call once the one before it has ended, and raises that one's error."""
    with ThreadPoolExecutor(1) as thread:
        latest = thread.submit(lambda: None)

        def start(call: Callable[..., None], *arguments: Any) -> None:
            nonlocal latest
            latest.result()
            latest = thread.submit(call, *arguments)

        yield start
        latest.result()


def _write(
    source: SourceModel, plan: CheckpointPlan, file: BinaryIO, runtime: Runtime, solved: "Solution", description: str
) -> str:
    layers = {layer.name: layer for layer in plan.layers}
    team, sym_range = runtime.team(), plan.settings.get("sym_range", "full")  # a GGUF's settings have none
    checksums: dict[str, str] = {}
    writer = CheckpointWriter(file, plan)
    source.download()
    with progress(description, source.nbytes) as advance, _in_background() as start:

        def chunks(name: str) -> Iterator[NDArray[Any]]:
            checksum = xxhash.xxh3_64()
            for chunk in source.chunks(name):
                checksum.update(as_bytes(chunk))
                yield chunk
                advance(chunk.nbytes)
            checksums[name] = checksum.hexdigest()

        def put(name: str, site: Site, runs: Iterable[NDArray[Any]]) -> None:
            for rows in runs:  # a solved layer's are read too, for the fingerprint
                if site.name not in solved:
                    rounded = round_to_nearest(name, rows, layers[site.name].grid, sym_range, runtime.isa, team)
                    start(writer.append_weight, site.name, rounded)
            if site.name in solved:
                weight = solved[site.name]()
                assert isinstance(weight, QuantizedWeight)
                start(writer.append_weight, site.name, weight)

        for name in source.specs:
            sites = source.structure.sites_of(name)
            if name in plan.floats:
                for rows in chunks(name):
                    is_weight = name in source.structure.parameters and rows.dtype in FLOAT_NAMES
                    if is_weight and not np.isfinite(to_float32(rows)).all():
                        raise not_finite(name)
                    start(writer.append, name, rows)
            elif sites[0].expert is not None:
                for expert, site in zip(chunks(name), sites, strict=True):
                    put(site.name, site, expert.swapaxes(1, 2) if site.transposed else expert)
            else:
                put(name, sites[0], [np.concatenate(list(chunks(name))).T] if sites[0].transposed else chunks(name))
    fingerprint = source.fingerprint(checksums)
    source.location.require_unchanged()
    writer.finish(fingerprint)
    return fingerprint
