"""A run's checkpoints, scores and diagnoses: each asked of the executor once, and kept in the cache."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import xxhash

from woqtool.base.cache import Cache
from woqtool.base.errors import ChangedError, InputError
from woqtool.base.option import Function
from woqtool.evaluation import chat_fidelity
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.divergence import summarize
from woqtool.evaluation.fidelity import WINDOW_TOKENS
from woqtool.evaluation.scores import Record, Scores, TaskScores
from woqtool.evaluation.settings import EvalSettings
from woqtool.gate.executors.interface import Executor, GroupLost, WorkerGroup, side_by_side
from woqtool.gate.executors.worker import Worker
from woqtool.gate.inputs import TaskSet, calibration_digest
from woqtool.gate.lock import Digests
from woqtool.gate.recipe import Recipe, Variant
from woqtool.gate.sampling import Looks
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target
from woqtool.targets.opening import open_cached
from woqtool.targets.quantized import Quantized
from woqtool.targets.sampling import generation_config_for

SHARD_CHARACTERS = 100_000  # about a minute's work for a small model, and all that a lost worker wastes

Opener = Callable[[], AbstractContextManager[Target]]


def _on_any_group(method: Function) -> Function:
    """If its group is lost it starts again, until the executor has none to give."""

    @functools.wraps(method)
    def persistent(*arguments: Any) -> Any:
        while True:
            try:
                return method(*arguments)
            except GroupLost:
                continue

    return persistent  # type: ignore[return-value]


class Results:
    def __init__(
        self, recipe: Recipe, tasks: TaskSet, model: FloatTarget | None, cache: Cache, executor: Executor
    ) -> None:
        self.looks = Looks(())
        self._answered: dict[str, Any] = {}  # lm-eval's requests, which a later look asks again
        self._recipe = recipe
        self._tasks = tasks
        self._model = model
        self._cache = cache
        self._executor = executor
        self._facts: dict[object, dict[str, Any]] = {}
        self._made: dict[Path, Quantized] = {}
        self._verify = functools.cache(lambda target: target.verify())
        self._maker = functools.cache(
            lambda settings: executor.group(recipe.quantize_options, settings, settings.solver_device)
        )
        self._text_digest = functools.cache(calibration_digest)
        self._effort = functools.cache(self._choose_effort)

    def on(self, tasks: TaskSet) -> "Results":
        """The same checkpoints, to be scored on other tasks."""
        other = copy.copy(self)
        other._tasks, other.looks = tasks, Looks(())
        return other

    @_on_any_group
    def facts(self, variant: Variant) -> dict[str, Any]:
        """The checkpoint's digest, size and bits per weight."""

        def read() -> dict[str, Any]:
            with self.open(variant) as target:
                return asdict(target.facts(self._cache)) | {"identity": target.identity(self._cache)}

        if variant.weights not in self._facts:
            facts = self._cache.value(self._key(variant.quantize), read) if variant.quantize else read()
            self._facts[variant.weights] = facts
        return self._facts[variant.weights]

    @_on_any_group
    def score(self, variant: Variant) -> tuple[Scores, dict[str, Any], list[str]]:
        """The scores by task, the runtime that made them, and its nodes."""
        group = self._executor.group(variant.options, variant.weights)
        tasks = self._tasks.settings.tasks
        return self._score(tasks, group, self._run_key(variant, group), lambda: self.open(variant), variant.options)

    @_on_any_group
    def score_float(self, model: FloatTarget) -> Scores:
        """The source itself is not scored on the built-in tasks, which measure the distance from it."""
        is_source = self._model and model.fingerprint(self._cache) == self._model.fingerprint(self._cache)
        tasks = self._tasks.settings.harness_tasks if is_source else self._tasks.settings.tasks
        group = self._executor.group(self._float_options, model)
        key = [model.identity(self._cache), group.signature["build"]]
        return self._score(tasks, group, key, lambda: nullcontext(model), self._float_options)[0]

    @_on_any_group
    def answers(self, side: Variant | FloatTarget, task: str, records: list[Record]) -> list[str]:
        is_chat = task == chat_fidelity.TASK
        asked = [self._tasks.data(task)[record["passage"]] if is_chat else record["prompt"] for record in records]
        settings, opener = self._portable_settings(task), functools.partial(self._open_any, side)
        if isinstance(side, Variant):
            options, group = side.options, self._executor.group(side.options, side.weights)
            key = self._run_key(side, group)
        else:
            options, group = self._float_options, self._executor.group(self._float_options, side)
            key = [side.identity(self._cache)]

        def write() -> list[str]:
            with opener() as target:
                return group.call(Worker.write_answers, target, options, asked, settings)

        return self._cache.value(["answers", key, asked, settings.thinking, options.context], write)

    @_on_any_group
    def digests(self, variant: Variant) -> Digests:
        group = self._executor.group(variant.options, variant.weights)

        def run() -> str | None:
            with self.open(variant) as target:
                return group.call(Worker.logits_digest, target, variant.options)

        logits = self._cache.value(["logits", self._run_key(variant, group)], run)
        return Digests(checkpoint=self.facts(variant)["digest"], logits=logits)

    def audit(self, variant: Variant) -> dict[str, Any]:
        return self._examine(variant, Worker.audit, variant.options)

    def error_profile(self, variant: Variant) -> dict[str, float]:
        return self._examine(variant, Worker.profile)

    def diagnose(self, variant: Variant) -> dict[str, Any]:
        return self._examine(variant, Worker.diagnose, variant.options)

    @_on_any_group
    def _examine(self, variant: Variant, method: Callable[..., Any], *arguments: Any) -> Any:
        """`method` takes the checkpoint and its float model."""
        model, group = self._float_model, self._executor.group(variant.options, variant.weights)

        def run() -> Any:
            with self.open(variant) as target:
                return group.call(method, target, model, *arguments)

        return self._cache.value([method.__name__, self._run_key(variant, group), model.identity(self._cache)], run)

    @property
    def _float_options(self) -> RuntimeOptions:
        return RuntimeOptions(threads=self._recipe.options.threads, context=self._recipe.context)

    def _open_any(self, side: Variant | FloatTarget) -> AbstractContextManager[Target]:
        return self.open(side) if isinstance(side, Variant) else nullcontext(side)

    def _portable_settings(self, task: str) -> EvalSettings:
        """Without this machine's paths, and with the task's limit at this look."""
        settings, look = self._tasks.settings, self.looks.limits.get(task)
        return replace(settings, data={}, include_path=None, limit=look or settings.limit_of(task), spread=bool(look))

    @property
    def _float_model(self) -> FloatTarget:
        if self._model is None:
            raise InputError("This needs the float model. Name it in the recipe, with `model`.")
        return self._model

    def _choose_effort(self, settings: QuantizeSettings) -> Effort:
        """A file that was made with ample memory is used again, however little is free now."""
        fullest = Effort.fullest(settings)
        if not fullest.needs_spare_memory:
            return fullest
        with self._cache.entry(self._key(settings, fullest), _suffix(settings)) as path:
            is_made = path.exists()
        return fullest if is_made else self._maker(settings).call(Worker.effort, self._float_model, settings)

    def _key(self, settings: QuantizeSettings, effort: Effort | None = None) -> list[object]:
        """Every ISA should write the same bytes. That is for a gate to check, and not for its cache to assume."""
        files = self._float_model.files  # The file records its source's name and licence.
        model = [self._float_model.identity(self._cache), files.identity, files.licence()]
        text = self._text_digest(settings.calibration) if settings.reads_calibration else None
        effort = effort or self._effort(settings)
        return ["checkpoint", model, text, settings.metadata(), effort, self._maker(settings).signature]

    def _run_key(self, variant: Variant, group: WorkerGroup) -> list[object]:
        return [self.facts(variant)["identity"], group.signature, variant.options.engine, variant.options.kv_dtype]

    @contextmanager
    def open(self, variant: Variant) -> Iterator[Quantized]:
        """Its checkpoint: the one given, or one in the cache, which stays there meanwhile."""
        if variant.quantize is None:
            assert variant.given is not None
            self._verify(variant.given)
            yield variant.given
            return
        key, suffix = self._key(variant.quantize), _suffix(variant.quantize)
        with self._cache.pinned(key, suffix) as path:
            with self._cache.entry(key, suffix):
                if path not in self._made or not path.exists():
                    try:
                        self._made[path] = open_cached(path)
                    except InputError:  # not made yet, or damaged since
                        self._make(variant.quantize, path)
                        self._made[path] = open_cached(path)
            yield self._made[path]

    def _make(self, settings: QuantizeSettings, path: Path) -> None:
        text = Path(settings.calibration) if settings.has_text_file else None
        arguments = (self._float_model, settings, text, self._recipe.quantize_options, self._effort(settings))
        try:
            self._maker(settings).produce(Worker.make, path, *arguments)
            self._cache.require_unchanged()
        except GroupLost:
            self._maker.cache_clear()
            raise
        except ChangedError:
            path.unlink(missing_ok=True)
            raise

    def _score(
        self, tasks: Sequence[str], group: WorkerGroup, key: object, opener: Opener, options: RuntimeOptions
    ) -> tuple[Scores, dict[str, Any], list[str]]:
        scores: Scores = {}
        runtime: dict[str, Any] = {}
        nodes: set[str] = set()
        for task in tasks:
            against = self._model and self._model.identity(self._cache)  # It also decides how a GGUF samples.
            full_key = [
                "scores",
                key,
                self._tasks.key(task),
                self.looks.limits.get(task),
                self._recipe.context,
                against,
            ]
            entry = self._cache.value(full_key, functools.partial(self._score_task, task, group, opener, options))
            scores |= {name: TaskScores.from_dict(data) for name, data in entry["scores"].items()}
            runtime = entry["runtime"]
            nodes.update(entry["nodes"])
        return scores, runtime, sorted(nodes)

    def _score_task(self, task: str, group: WorkerGroup, opener: Opener, options: RuntimeOptions) -> dict[str, Any]:
        with opener() as target:
            runtime = group.call(Worker.describe, target, options)
            scores = (self._builtin if task in BUILTIN_TASKS else self._harness)(task, group, target, options)
        return {"runtime": runtime, "nodes": sorted(group.used), "scores": {n: s.to_dict() for n, s in scores.items()}}

    def _harness(self, task: str, group: WorkerGroup, target: Target, options: RuntimeOptions) -> Scores:
        from woqtool.gate.harness_proxy import score_task

        settings = self._portable_settings(task)

        def ask(kind: str, asked: list[Any]) -> list[Any]:
            count = min(_shards(group, sum(len(str(arguments)) for arguments in asked)), len(asked))
            parts = [asked[len(asked) * i // count : len(asked) * (i + 1) // count] for i in range(count)]
            config = generation_config_for(target, self._model) if kind == "generate_until" else None
            answer = functools.partial(group.call, Worker.answer, target, options, task, settings, config, kind)
            return list(itertools.chain.from_iterable(side_by_side(answer, parts, min(count, group.size))))

        def ask_new(kind: str, asked: list[Any]) -> list[Any]:
            keys = [xxhash.xxh3_128_hexdigest(repr([scorer, kind, arguments]).encode()) for arguments in asked]
            new = [index for index, key in enumerate(keys) if key not in self._answered]
            answers = ask(kind, [asked[index] for index in new]) if new else []
            self._answered |= {keys[index]: answer for index, answer in zip(new, answers, strict=True)}
            return [self._answered[key] for key in keys]

        scorer = repr([target.identity(self._cache), group.signature, options, task])
        tokenizer = (
            target.tokenizer(options) if settings.chat else None
        )  # prompts are written here, which takes no engine
        if tokenizer and not tokenizer.chat_template:
            raise InputError("The model has no chat template. Leave out `chat`.")
        harness = self._tasks.harness(task)
        # A task that samples asks the same question several times.
        asker = ask_new if self.looks.may_grow(task) and not harness.repeats else ask
        return score_task(harness, settings, asker, tokenizer, alone=self._executor.width == 1)

    def _builtin(self, task: str, group: WorkerGroup, target: Target, options: RuntimeOptions) -> Scores:
        model, data = self._float_model, self._tasks.data(task)
        settings = self._portable_settings(task)
        characters = len(str(data))
        most = 4 * (options.context or WINDOW_TOKENS) * (settings.limit_of(task) or characters)  # roughly
        count = _shards(group, min(characters, most))
        arguments = (target, options, model, model.identity(self._cache), task, data, settings)
        compare = functools.partial(group.call, Worker.compare, *arguments)
        return {task: summarize(side_by_side(compare, [(i, count) for i in range(count)], min(count, group.size)))}


def _suffix(settings: QuantizeSettings) -> str:
    return ".gguf" if settings.gguf_type else ".safetensors"


def _shards(group: WorkerGroup, characters: int) -> int:
    return 1 if group.size == 1 else -(-characters // SHARD_CHARACTERS)
