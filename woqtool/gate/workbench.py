"""The work behind a run: quantizing, scoring and diagnosing, each done once and kept in the cache."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from woqtool.checkpoint.reader import Checkpoint
from woqtool.checkpoint.summary import bits_per_weight
from woqtool.engine.interface import Engine, added_prefix
from woqtool.engine.runtime import RuntimeOptions
from woqtool.errors import DamagedFileError, InputError
from woqtool.evaluation import fidelity
from woqtool.evaluation.scores import TaskScores
from woqtool.evaluation.settings import FIDELITY
from woqtool.files import atomic_write
from woqtool.cache import Cache
from woqtool.gate.inputs import FloatModel, TaskSet, calibration_digest, device_digest
from woqtool.gate.recipe import Recipe, Variant
from woqtool.models.engines import load_checkpoint_engine, load_float_engine
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.text import some_of

Scores = dict[str, TaskScores]


class Workbench:
    def __init__(self, recipe: Recipe, tasks: TaskSet, model: FloatModel | None, store: Cache) -> None:
        self._recipe = recipe
        self._tasks = tasks
        self._model = model
        self._cache = store
        self._facts: dict[QuantizeSettings | Path, dict[str, Any]] = {}
        self._text_digest = cache(calibration_digest)
        self._reference = cache(
            lambda: load_float_engine(self._float_model.source, self._float_options, batches_only=True)
        )
        self._float_options = RuntimeOptions(threads=recipe.options.threads, context=recipe.context)

    def facts(self, variant: Variant) -> dict[str, Any]:
        """The checkpoint's digest, size and bits per weight."""

        def read() -> dict[str, Any]:
            with self._checkpoint(variant) as checkpoint:
                bits = bits_per_weight(checkpoint.layers.values())
                return {"digest": checkpoint.digest, "file_bytes": checkpoint.file_bytes, "bits_per_weight": bits}

        weights = variant.weights
        if weights not in self._facts:
            self._facts[weights] = read() if isinstance(weights, Path) else self._cache.value(self._key(weights), read)
        return self._facts[weights]

    def score(self, variant: Variant) -> tuple[Scores, dict[str, Any]]:
        """The scores by task, and the runtime that made them."""

        def load() -> Engine:
            with self._checkpoint(variant) as checkpoint:
                return load_checkpoint_engine(checkpoint, variant.options)

        return self._score(self._run_key(variant), load)

    def score_float(self, model: FloatModel) -> tuple[Scores, dict[str, Any]]:
        """The source itself is not scored on fidelity, which measures the distance from it."""
        skipped = [FIDELITY] if self._model and model.fingerprint == self._model.fingerprint else []
        key = [model.fingerprint, model.small_files]
        return self._score(key, lambda: load_float_engine(model.source, self._float_options), skipped)

    def error_profile(self, variant: Variant) -> dict[str, float]:
        def measure() -> dict[str, float]:
            from woqtool.evaluation.diagnosis.diagnose import error_profile

            with self._checkpoint(variant) as checkpoint:
                return error_profile(checkpoint, self._float_model.source)

        return self._cache.value(["profile", self.facts(variant)["digest"], self._float_model.fingerprint], measure)

    def diagnose(self, variant: Variant) -> dict[str, Any]:
        def run() -> dict[str, Any]:
            from woqtool.evaluation.diagnosis.diagnose import diagnose

            with self._checkpoint(variant) as checkpoint:
                return asdict(diagnose(checkpoint, self._float_model.source, variant.options))

        return self._cache.value(["diagnosis", self._run_key(variant), self._float_model.fingerprint], run)

    @property
    def _float_model(self) -> FloatModel:
        if self._model is None:
            raise InputError("This needs the float model. Name it in the recipe, with `model`.")
        return self._model

    def _key(self, settings: QuantizeSettings) -> list[object]:
        """Every ISA should write the same bytes. That is for a gate to check, and not for its cache to assume."""
        model, runtime = self._float_model, self._recipe.quantize_options.resolve()
        text = self._text_digest(settings.calibration) if settings.needs_text else None
        inputs = [model.fingerprint, model.small_files, text]
        return ["checkpoint", inputs, settings.metadata(), runtime.isa, runtime.threads]

    def _run_key(self, variant: Variant) -> list[object]:
        runtime = variant.options.resolve()
        device = None if runtime.device == "cpu" else device_digest(runtime.device)
        return [self.facts(variant)["digest"], asdict(runtime), variant.options.engine, device]

    @contextmanager
    def _checkpoint(self, variant: Variant) -> Iterator[Checkpoint]:
        if isinstance(variant.weights, Path):
            yield _verified(variant.weights)
            return
        with self._cache.entry(self._key(variant.weights), ".safetensors") as path:
            try:
                checkpoint = _verified(path)
            except InputError:  # not made yet, or damaged since
                from woqtool.pipeline.make import make_checkpoint
                from woqtool.pipeline.plan import make_plan

                source, runtime = self._float_model.source, self._recipe.quantize_options.resolve()
                make_checkpoint(source, make_plan(source, variant.weights), variant.weights, path, runtime)
                checkpoint = Checkpoint(path)
            yield checkpoint

    def _score(
        self, key: object, load: Callable[[], Engine], skipped: Sequence[str] = ()
    ) -> tuple[Scores, dict[str, Any]]:
        engine = cache(load)
        scores: Scores = {}
        runtime: dict[str, Any] = {}
        for task in (task for task in self._tasks.settings.tasks if task not in skipped):
            against = self._float_model.fingerprint if task == FIDELITY else None
            full_key = ["scores", key, self._tasks.key(task), self._recipe.context, against]
            entry = self._cache.value(full_key, partial(self._score_task, task, engine))
            scores |= {name: TaskScores.from_dict(data) for name, data in entry["scores"].items()}
            runtime = entry["runtime"]
        return scores, runtime

    def _score_task(self, task: str, load: Callable[[], Engine]) -> dict[str, Any]:
        engine, context = load(), self._recipe.context
        if task == FIDELITY:
            text, settings = self._tasks.text, self._tasks.settings
            scores = {
                task: fidelity.score_fidelity(
                    engine, self._reference(), text, settings, context, self._reference_hidden
                )
            }
        else:
            scores = self._tasks.harness(task).score(engine, context)
        runtime = engine.runtime | {"adds_bos": bool(added_prefix(engine.tokenizer))}
        return {"runtime": runtime, "scores": {name: task_scores.to_dict() for name, task_scores in scores.items()}}

    def _reference_hidden(self, windows: Sequence[list[int]]) -> NDArray[np.float32]:
        """The float decoder runs once for all variants. What its head sees is far smaller than its logits."""
        with self._cache.entry(["hidden", self._float_model.fingerprint, windows], ".npy") as path:
            with suppress(FileNotFoundError):
                data = path.read_bytes()
                if xxhash.xxh3_64_digest(data[:-8]) == data[-8:]:
                    return np.load(io.BytesIO(data))
            hidden = fidelity.all_positions(self._reference())(windows)
            np.save(buffer := io.BytesIO(), hidden)
            with atomic_write(path) as file:
                file.write(buffer.getvalue() + xxhash.xxh3_64_digest(buffer.getvalue()))
            return hidden


def _verified(path: Path) -> Checkpoint:
    """Scores are cached by the header's checksums, so the tensors must be known to match them."""
    checkpoint = Checkpoint(path)
    if damaged := checkpoint.damaged_tensors():
        raise DamagedFileError(f"{path} is damaged: the checksum fails for {some_of(damaged)}. Copy it again.")
    return checkpoint
