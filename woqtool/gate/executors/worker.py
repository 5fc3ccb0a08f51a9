"""The work behind a run, on whichever machine this is. It is given files and plain values, and gives plain values."""

from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from woqtool.cache import Cache, build_id, file_digest
from woqtool.engine.interface import Engine, added_prefix
from woqtool.errors import MachineError
from woqtool.evaluation.builtin import compare
from woqtool.evaluation.divergence import Divergences, Reference
from woqtool.evaluation.settings import EvalSettings
from woqtool.evaluation.targets import CheckpointTarget, FloatTarget, Target
from woqtool.pipeline.quantize import make_checkpoint
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.runtime import sycl
from woqtool.runtime.options import RuntimeOptions


class Worker:
    """It keeps the engine that it used last."""

    def __init__(self, store: Cache) -> None:
        self._cache = store
        self._loaded: tuple[Target, RuntimeOptions, Engine] | None = None
        self._reference = lru_cache(1)(lambda model, options: model.load(options, batches_only=True))

    def offer(self, options: RuntimeOptions, solver_device: str) -> dict[str, Any]:
        """All about this machine that decides a result."""
        runtime = options.resolve()
        if solver_device != "cpu":
            from woqtool.calibration import products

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
        self, output: Path, model: FloatTarget, settings: QuantizeSettings, text: Path | None, options: RuntimeOptions
    ) -> None:
        """`text` is the calibration file, if the settings name one."""
        from woqtool.pipeline.plan import make_plan

        self._loaded = None
        source, settings = model.model, replace(settings, calibration=str(text or settings.calibration))
        make_checkpoint(source, make_plan(source, settings), settings, output, options.resolve(), force=True)

    def describe(self, target: Target, options: RuntimeOptions) -> dict[str, Any]:
        engine = self._engine(target, options)
        return engine.runtime | {"adds_bos": bool(added_prefix(engine.tokenizer))}

    def answer(
        self, target: Target, options: RuntimeOptions, task: str, batch_size: int | None, kind: str, asked: list[Any]
    ) -> list[Any]:
        """lm-eval's requests of one kind, as their arguments."""
        from woqtool.evaluation.harness_model import HarnessModel

        model = HarnessModel(self._engine(target, options), task, options.context, batch_size)
        return getattr(model, kind)([SimpleNamespace(args=arguments) for arguments in asked])

    def compare(
        self,
        target: Target,
        options: RuntimeOptions,
        model: FloatTarget,
        identity: object,
        task: str,
        data: Any,
        settings: EvalSettings,
        shard: tuple[int, int],
    ) -> Divergences:
        """A built-in task, on the i-th of n parts of its passages. `identity` is the float model's."""
        engine = self._engine(target, options)
        reference = self._reference(model, RuntimeOptions(threads=options.threads, context=options.context))
        return compare(
            task, data, engine, Reference(reference, self._cache, identity), settings, options.context, shard
        )

    def profile(self, target: CheckpointTarget, model: FloatTarget) -> dict[str, float]:
        from woqtool.evaluation.diagnosis.diagnose import error_profile

        return error_profile(target.checkpoint, model.model)

    def diagnose(self, target: CheckpointTarget, model: FloatTarget, options: RuntimeOptions) -> dict[str, Any]:
        from woqtool.evaluation.diagnosis.diagnose import diagnose

        self._loaded = None
        return asdict(diagnose(target.checkpoint, model.model, options))

    def _engine(self, target: Target, options: RuntimeOptions) -> Engine:
        if self._loaded is None or self._loaded[:2] != (target, options):
            self._loaded = None  # so that two are never in memory
            self._loaded = target, options, target.load(options)
        return self._loaded[2]
