"""The work behind a run, on whichever machine this is. It is given files and plain values, and gives plain values."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.cache import Cache, build_id, file_digest
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine import sycl
from woqtool.engine.interface import Engine, added_prefix
from woqtool.engine.runtime import RuntimeOptions
from woqtool.errors import MachineError
from woqtool.evaluation import fidelity
from woqtool.evaluation.settings import EvalSettings
from woqtool.files import atomic_write
from woqtool.models.engines import load_checkpoint_engine, load_float_engine
from woqtool.models.location import Location
from woqtool.pipeline.settings import QuantizeSettings

if TYPE_CHECKING:
    from woqtool.models.source import SourceModel

Weights = Path | Location  # a checkpoint, or a float model


class Worker:
    """It keeps the engine that it used last."""

    def __init__(self, store: Cache) -> None:
        self._cache = store
        self._loaded: tuple[Weights, RuntimeOptions, Engine] | None = None
        self._source = cache(_open_source)
        self._reference = lru_cache(1)(
            lambda model, options: load_float_engine(self._source(model), options, batches_only=True)
        )

    def offer(self, options: RuntimeOptions, solver_device: str) -> dict[str, Any]:
        """All about this machine that decides a result."""
        runtime = options.resolve()
        if solver_device != "cpu":
            from woqtool.methods import products

            products.solver_device(solver_device)
        if runtime.isa != options.isa and options.isa not in (None, "auto"):  # the variant is there to test that ISA
            raise MachineError(f"The {options.isa} kernels fail their self-test on this CPU. See `woq doctor`.")
        signature = asdict(runtime) | {"build": build_id()}
        if runtime.device != "cpu" and (library := sycl.library_path()):
            device = sycl.open_device(runtime.device)
            signature["sycl"] = [file_digest(library), sycl.list_devices(), device.handle.sub_group]
            signature["gpu"] = device.kind == "gpu"
        return signature

    def make(
        self, output: Path, model: Location, settings: QuantizeSettings, text: Path | None, options: RuntimeOptions
    ) -> None:
        """`text` is the calibration file, if the settings name one."""
        from woqtool.pipeline.make import make_checkpoint
        from woqtool.pipeline.plan import make_plan

        self._loaded = None
        source, settings = self._source(model), replace(settings, calibration=str(text or settings.calibration))
        make_checkpoint(source, make_plan(source, settings), settings, output, options.resolve())

    def describe(self, weights: Weights, options: RuntimeOptions) -> dict[str, Any]:
        engine = self._engine(weights, options)
        return engine.runtime | {"adds_bos": bool(added_prefix(engine.tokenizer))}

    def answer(
        self, weights: Weights, options: RuntimeOptions, task: str, batch_size: int | None, kind: str, asked: list[Any]
    ) -> list[Any]:
        """lm-eval's requests of one kind, as their arguments."""
        from woqtool.evaluation.adapter import EngineLM

        model = EngineLM(self._engine(weights, options), task, options.context, batch_size)
        return getattr(model, kind)([SimpleNamespace(args=arguments) for arguments in asked])

    def compare(
        self,
        weights: Weights,
        options: RuntimeOptions,
        model: Location,
        fingerprint: str,
        text: str,
        settings: EvalSettings,
        shard: tuple[int, int],
    ) -> fidelity.Divergences:
        """fidelity, on the i-th of n parts of the text."""
        engine = self._engine(weights, options)
        reference = self._reference(model, RuntimeOptions(threads=options.threads, context=options.context))
        hidden = partial(self._reference_hidden, reference, fingerprint)
        return fidelity.window_divergences(engine, reference, text, settings, options.context, hidden, shard)

    def profile(self, path: Path, model: Location) -> dict[str, float]:
        from woqtool.evaluation.diagnosis.diagnose import error_profile

        return error_profile(Checkpoint(path), self._source(model))

    def diagnose(self, path: Path, model: Location, options: RuntimeOptions) -> dict[str, Any]:
        from woqtool.evaluation.diagnosis.diagnose import diagnose

        self._loaded = None
        return asdict(diagnose(Checkpoint(path), self._source(model), options))

    def _engine(self, weights: Weights, options: RuntimeOptions) -> Engine:
        if self._loaded is None or self._loaded[:2] != (weights, options):
            self._loaded = None
            if isinstance(weights, Path):
                self._loaded = weights, options, load_checkpoint_engine(Checkpoint(weights), options)
            else:
                self._loaded = weights, options, load_float_engine(self._source(weights), options)
        return self._loaded[2]

    def _reference_hidden(
        self, reference: Engine, fingerprint: str, windows: Sequence[list[int]]
    ) -> NDArray[np.float32]:
        """The float decoder runs once for all variants. What its head sees is far smaller than its logits."""
        with self._cache.entry(["hidden", fingerprint, windows], ".npy") as path:
            with suppress(FileNotFoundError):
                data = path.read_bytes()
                if xxhash.xxh3_64_digest(data[:-8]) == data[-8:]:
                    return np.load(io.BytesIO(data))
            hidden = fidelity.all_positions(reference)(windows)
            np.save(buffer := io.BytesIO(), hidden)
            with atomic_write(path) as file:
                file.write(buffer.getvalue() + xxhash.xxh3_64_digest(buffer.getvalue()))
            return hidden


def _open_source(location: Location) -> "SourceModel":
    from woqtool.models.source import SourceModel

    return SourceModel(location)
