"""A run's checkpoints, scores and diagnoses: each asked of the crew once, and kept in the cache."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from woqtool.cache import Cache
from woqtool.checkpoint.reader import Checkpoint
from woqtool.checkpoint.summary import bits_per_weight
from woqtool.engine.runtime import RuntimeOptions
from woqtool.errors import ChangedError, InputError
from woqtool.evaluation import fidelity
from woqtool.evaluation.scores import TaskScores
from woqtool.evaluation.settings import FIDELITY
from woqtool.gate.crew import Crew, Team, TeamLost, side_by_side
from woqtool.gate.inputs import FloatModel, TaskSet, calibration_digest
from woqtool.gate.recipe import Recipe, Variant
from woqtool.gate.worker import Weights, Worker
from woqtool.pipeline.settings import QuantizeSettings

SHARD_CHARACTERS = 100_000  # about a minute's work for a small model, and all that a lost worker wastes

Scores = dict[str, TaskScores]
Opener = Callable[[], AbstractContextManager[Weights]]
Method = TypeVar("Method", bound=Callable[..., Any])


def _on_any_team(method: Method) -> Method:
    """If its team is lost it starts again, until the crew has none to give."""

    @functools.wraps(method)
    def persistent(*arguments: Any) -> Any:
        while True:
            try:
                return method(*arguments)
            except TeamLost:
                continue

    return persistent  # type: ignore[return-value]


class Workbench:
    def __init__(self, recipe: Recipe, tasks: TaskSet, model: FloatModel | None, store: Cache, crew: Crew) -> None:
        self._recipe = recipe
        self._tasks = tasks
        self._model = model
        self._cache = store
        self._crew = crew
        self._facts: dict[QuantizeSettings | Path, dict[str, Any]] = {}
        self._verified: set[Path] = set()
        self._maker = functools.cache(
            lambda settings: crew.team(recipe.quantize_options, settings, settings.solver_device)
        )
        self._text_digest = functools.cache(calibration_digest)

    @_on_any_team
    def facts(self, variant: Variant) -> dict[str, Any]:
        """The checkpoint's digest, size and bits per weight."""

        def read() -> dict[str, Any]:
            with self._checkpoint(variant) as path:
                checkpoint = Checkpoint(path)
            bits = bits_per_weight(checkpoint.layers.values())
            return {"digest": checkpoint.digest, "file_bytes": checkpoint.file_bytes, "bits_per_weight": bits}

        weights = variant.weights
        if weights not in self._facts:
            self._facts[weights] = read() if isinstance(weights, Path) else self._cache.value(self._key(weights), read)
        return self._facts[weights]

    @_on_any_team
    def score(self, variant: Variant) -> tuple[Scores, dict[str, Any], list[str]]:
        """The scores by task, the runtime that made them, and its nodes."""
        team = self._crew.team(variant.options, variant.weights)
        return self._score(team, self._run_key(variant, team), lambda: self._checkpoint(variant), variant.options, ())

    @_on_any_team
    def score_float(self, model: FloatModel) -> Scores:
        """The source itself is not scored on fidelity, which measures the distance from it."""
        skipped = [FIDELITY] if self._model and model.fingerprint == self._model.fingerprint else []
        options = RuntimeOptions(threads=self._recipe.options.threads, context=self._recipe.context)
        team = self._crew.team(options, model.location)
        key = [model.fingerprint, model.small_files, team.signature["build"]]
        return self._score(team, key, lambda: nullcontext(model.location), options, skipped)[0]

    @_on_any_team
    def error_profile(self, variant: Variant) -> dict[str, float]:
        model, team = self._float_model, self._crew.team(variant.options, variant.weights)

        def measure() -> dict[str, float]:
            with self._checkpoint(variant) as path:
                return team.call(Worker.profile, path, model.location)

        key = ["profile", self.facts(variant)["digest"], model.fingerprint, team.signature["build"]]
        return self._cache.value(key, measure)

    @_on_any_team
    def diagnose(self, variant: Variant) -> dict[str, Any]:
        model, team = self._float_model, self._crew.team(variant.options, variant.weights)

        def run() -> dict[str, Any]:
            with self._checkpoint(variant) as path:
                return team.call(Worker.diagnose, path, model.location, variant.options)

        return self._cache.value(["diagnosis", self._run_key(variant, team), model.fingerprint], run)

    @property
    def _float_model(self) -> FloatModel:
        if self._model is None:
            raise InputError("This needs the float model. Name it in the recipe, with `model`.")
        return self._model

    def _key(self, settings: QuantizeSettings) -> list[object]:
        """Every ISA should write the same bytes. That is for a gate to check, and not for its cache to assume."""
        model = self._float_model
        text = self._text_digest(settings.calibration) if settings.needs_text else None
        return [
            "checkpoint",
            model.fingerprint,
            model.small_files,
            text,
            settings.metadata(),
            self._maker(settings).signature,
        ]

    def _run_key(self, variant: Variant, team: Team) -> list[object]:
        return [self.facts(variant)["digest"], team.signature, variant.options.engine]

    @contextmanager
    def _checkpoint(self, variant: Variant) -> Iterator[Path]:
        weights = variant.weights
        if isinstance(weights, Path):
            self._verify(weights)
            yield weights
            return
        key = self._key(weights)
        with self._cache.pinned(key, ".safetensors") as path:
            with self._cache.entry(key, ".safetensors"):
                try:
                    self._verify(path)
                except InputError:  # not made yet, or damaged since
                    self._make(weights, path)
            yield path

    def _verify(self, path: Path) -> None:
        """Scores are cached by the header's checksums, so the tensors must be known to match them."""
        if path not in self._verified or not path.exists():
            Checkpoint(path).verify()
            self._verified.add(path)

    def _make(self, settings: QuantizeSettings, path: Path) -> None:
        text = Path(settings.calibration) if settings.has_text_file else None
        arguments = (self._float_model.location, settings, text)
        try:
            self._maker(settings).produce(Worker.make, path, *arguments, self._recipe.quantize_options)
        except TeamLost:
            self._maker.cache_clear()
            raise
        try:
            self._cache.require_unchanged()
        except ChangedError:
            path.unlink()
            raise

    def _score(
        self, team: Team, key: object, weights: Opener, options: RuntimeOptions, skipped: Sequence[str]
    ) -> tuple[Scores, dict[str, Any], list[str]]:
        scores: Scores = {}
        runtime: dict[str, Any] = {}
        nodes: set[str] = set()
        for task in (task for task in self._tasks.settings.tasks if task not in skipped):
            against = self._float_model.fingerprint if task == FIDELITY else None
            full_key = ["scores", key, self._tasks.key(task), self._recipe.context, against]
            entry = self._cache.value(full_key, functools.partial(self._score_task, task, team, weights, options))
            scores |= {name: TaskScores.from_dict(data) for name, data in entry["scores"].items()}
            runtime = entry["runtime"]
            nodes.update(entry["nodes"])
        return scores, runtime, sorted(nodes)

    def _score_task(self, task: str, team: Team, find: Opener, options: RuntimeOptions) -> dict[str, Any]:
        with find() as weights:
            runtime = team.call(Worker.describe, weights, options)
            if task == FIDELITY:
                scores = {task: self._fidelity(team, weights, options)}
            else:
                scores = self._harness(task, team, weights, options)
        return {"runtime": runtime, "nodes": sorted(team.used), "scores": {n: s.to_dict() for n, s in scores.items()}}

    def _harness(self, task: str, team: Team, weights: Weights, options: RuntimeOptions) -> Scores:
        from woqtool.gate.proxy import chat_tokenizer, score_task

        settings = self._tasks.settings

        def ask(kind: str, asked: list[Any]) -> list[Any]:
            count = min(_shards(team, sum(len(str(arguments)) for arguments in asked)), len(asked))
            parts = [asked[len(asked) * i // count : len(asked) * (i + 1) // count] for i in range(count)]
            answer = functools.partial(team.call, Worker.answer, weights, options, task, settings.batch_size, kind)
            return list(itertools.chain.from_iterable(side_by_side(answer, parts, min(count, team.size))))

        tokenizer = chat_tokenizer(weights) if settings.chat else None
        return score_task(self._tasks.harness(task), ask, tokenizer, alone=self._crew.width == 1)

    def _fidelity(self, team: Team, weights: Weights, options: RuntimeOptions) -> TaskScores:
        model, text, settings = (
            self._float_model,
            self._tasks.text,
            replace(self._tasks.settings, data={}, include_path=None),
        )
        most = 4 * (options.context or fidelity.WINDOW_TOKENS) * (settings.limit or len(text))  # characters, roughly
        count = _shards(team, min(len(text), most))
        compare = functools.partial(
            team.call, Worker.compare, weights, options, model.location, model.fingerprint, text, settings
        )
        return fidelity.summarize(side_by_side(compare, [(i, count) for i in range(count)], min(count, team.size)))


def _shards(team: Team, characters: int) -> int:
    return 1 if team.size == 1 else -(-characters // SHARD_CHARACTERS)
