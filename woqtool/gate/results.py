"""Gets a run's checkpoints, scores and diagnoses from the executor, once each, and keeps them in the cache."""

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
from woqtool.gate.executors.interface import Executor, GroupLost, WorkerGroup, parallel_map
from woqtool.gate.executors.worker import Worker
from woqtool.gate.inputs import TaskSet, calibration_digest
from woqtool.gate.lock import Digests
from woqtool.gate.recipe import Recipe, Variant
from woqtool.gate.sampling import SampleSizes
from woqtool.pipeline.effort import Effort
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target
from woqtool.targets.opening import open_cached
from woqtool.targets.quantized import Quantized

SHARD_CHARACTERS = 100_000  # about a minute's work for a small model, which is the most that a lost worker wastes

Subject = Variant | FloatTarget  # a model that can be scored


def _retry_if_group_lost(method: Function) -> Function:
    """Calls the method again whenever it loses all its workers, until the executor has no other group to give."""

    @functools.wraps(method)
    def retrying(*arguments: Any) -> Any:
        while True:
            try:
                return method(*arguments)
            except GroupLost:
                continue

    return retrying  # type: ignore[return-value]


class Results:
    def __init__(
        self, recipe: Recipe, tasks: TaskSet, model: FloatTarget | None, cache: Cache, executor: Executor
    ) -> None:
        self.sample_sizes = SampleSizes(())
        self._answered: dict[str, Any] = {}  # answers to lm-eval's requests, which each larger sample repeats
        self._recipe = recipe
        self._tasks = tasks
        self.model = model
        self._cache = cache
        self._executor = executor
        self._facts: dict[object, dict[str, Any]] = {}
        self._made: dict[Path, Quantized] = {}
        self._verify = functools.cache(lambda target: target.verify())
        self._quantizer_group = functools.cache(
            lambda settings: executor.group(recipe.quantize_options, settings, settings.solver_device)
        )
        self._text_digest = functools.cache(calibration_digest)
        self._effort = functools.cache(self._choose_effort)

    def for_tasks(self, tasks: TaskSet) -> "Results":
        """Returns Results that share these checkpoints, and score them on other tasks."""
        other = copy.copy(self)
        other._tasks, other.sample_sizes = tasks, SampleSizes(())
        return other

    @_retry_if_group_lost
    def facts(self, variant: Variant) -> dict[str, Any]:
        """Returns the checkpoint's digest, size and bits per weight."""

        def read() -> dict[str, Any]:
            with self.open(variant) as target:
                return asdict(target.facts(self._cache)) | {"identity": target.identity(self._cache)}

        if variant.weights not in self._facts:
            facts = self._cache.value(self._key(variant.quantize), read) if variant.quantize else read()
            self._facts[variant.weights] = facts
        return self._facts[variant.weights]

    @_retry_if_group_lost
    def score(self, variant: Variant) -> tuple[Scores, dict[str, Any], list[str]]:
        """Returns the scores by task, the runtime that computed them, and the cluster's nodes that did so."""
        group = self._group(variant)
        return self._score(self._tasks.settings.tasks, variant, group, self._run_key(variant, group))

    @_retry_if_group_lost
    def score_float(self, model: FloatTarget) -> Scores:
        """Scores a float model. The source model skips the built-in tasks, which measure the distance from it."""
        is_source = self.model and model.fingerprint(self._cache) == self.model.fingerprint(self._cache)
        tasks = self._tasks.settings.harness_tasks if is_source else self._tasks.settings.tasks
        group = self._group(model)
        return self._score(tasks, model, group, [model.identity(self._cache), group.signature["build"]])[0]

    @_retry_if_group_lost
    def answers(self, subject: Subject, task: str, records: list[Record]) -> list[str]:
        is_chat = task == chat_fidelity.TASK
        asked = [self._tasks.data(task)[record["passage"]] if is_chat else record["prompt"] for record in records]
        settings, options, group = self._portable_settings(task), self._options(subject), self._group(subject)
        run_key = self._run_key(subject, group) if isinstance(subject, Variant) else [subject.identity(self._cache)]
        key = ["answers", run_key, asked, settings.thinking, options.context]
        return self._cached_call(key, subject, group, Worker.write_answers, options, asked, settings)

    @_retry_if_group_lost
    def digests(self, variant: Variant) -> Digests:
        group = self._group(variant)
        key = ["logits", self._run_key(variant, group)]
        logits = self._cached_call(key, variant, group, Worker.logits_digest, variant.options)
        return Digests(checkpoint=self.facts(variant)["digest"], logits=logits)

    def audit(self, variant: Variant) -> dict[str, Any]:
        return self._examine(variant, Worker.audit, variant.options)

    def error_profile(self, variant: Variant) -> dict[str, float]:
        return self._examine(variant, Worker.profile)

    def diagnose(self, variant: Variant) -> dict[str, Any]:
        return self._examine(variant, Worker.diagnose, variant.options)

    @_retry_if_group_lost
    def _examine(self, variant: Variant, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of Worker that compares a checkpoint with its float model."""
        model, group = self._float_model, self._group(variant)
        key = [method.__name__, self._run_key(variant, group), model.identity(self._cache)]
        return self._cached_call(key, variant, group, method, model, *arguments)

    def _cached_call(
        self, key: object, subject: Subject, group: WorkerGroup, method: Callable[..., Any], *arguments: Any
    ) -> Any:
        def run() -> Any:
            with self._open_subject(subject) as target:
                return group.call(method, target, *arguments)

        return self._cache.value(key, run)

    def _options(self, subject: Subject) -> RuntimeOptions:
        if isinstance(subject, Variant):
            return subject.options
        return RuntimeOptions(threads=self._recipe.options.threads, context=self._recipe.context)

    def _group(self, subject: Subject) -> WorkerGroup:
        job = subject.weights if isinstance(subject, Variant) else subject
        return self._executor.group(self._options(subject), job)

    def _open_subject(self, subject: Subject) -> AbstractContextManager[Target]:
        return self.open(subject) if isinstance(subject, Variant) else nullcontext(subject)

    def _portable_settings(self, task: str) -> EvalSettings:
        """Returns the settings for a worker: without this machine's paths, and limited to the task's current sample."""
        settings, size = self._tasks.settings, self.sample_sizes.limits.get(task)
        return replace(settings, data={}, include_path=None, limit=size or settings.limit_of(task), spread=bool(size))

    @property
    def _float_model(self) -> FloatTarget:
        if self.model is None:
            raise InputError("This needs the float model. Name it in the recipe, with `model`.")
        return self.model

    def _choose_effort(self, settings: QuantizeSettings) -> Effort:
        """Returns the effort that free memory allows, or the fullest effort if the cache already has that file."""
        fullest = Effort.fullest(settings)
        if not fullest.needs_spare_memory:
            return fullest
        with self._cache.entry(self._key(settings, fullest), settings.format.suffix) as path:
            is_made = path.exists()
        return fullest if is_made else self._quantizer_group(settings).call(Worker.effort, self._float_model, settings)

    def _key(self, settings: QuantizeSettings, effort: Effort | None = None) -> list[object]:
        """Returns a checkpoint's cache key. It includes the ISA: every ISA should write the same bytes, but a gate must
        be able to check that, so the cache can't assume it."""
        files = self._float_model.files  # The file records its source's name and licence.
        model = [self._float_model.identity(self._cache), files.identity, files.licence()]
        text = self._text_digest(settings.calibration) if settings.reads_calibration else None
        effort = effort or self._effort(settings)
        return ["checkpoint", model, text, settings.metadata(), effort, self._quantizer_group(settings).signature]

    def _run_key(self, variant: Variant, group: WorkerGroup) -> list[object]:
        return [self.facts(variant)["identity"], group.signature, variant.options.engine, variant.options.kv_dtype]

    @contextmanager
    def open(self, variant: Variant) -> Iterator[Quantized]:
        """Yields the variant's given checkpoint, or makes one in the cache and pins it there while the block runs."""
        if variant.quantize is None:
            assert variant.given is not None
            self._verify(variant.given)
            yield variant.given
            return
        key, suffix = self._key(variant.quantize), variant.quantize.format.suffix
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
            self._quantizer_group(settings).produce(Worker.make, path, *arguments)
            self._cache.require_unchanged()
        except GroupLost:
            self._quantizer_group.cache_clear()
            raise
        except ChangedError:
            path.unlink(missing_ok=True)
            raise

    def _score(
        self, tasks: Sequence[str], subject: Subject, group: WorkerGroup, run_key: object
    ) -> tuple[Scores, dict[str, Any], list[str]]:
        scores: Scores = {}
        runtime: dict[str, Any] = {}
        nodes: set[str] = set()
        for task in tasks:
            source = self.model and self.model.identity(self._cache)  # The source also decides how a GGUF samples.
            size = self.sample_sizes.limits.get(task)
            key = ["scores", run_key, self._tasks.key(task), size, self._recipe.context, source]
            entry = self._cache.value(key, functools.partial(self._score_task, task, subject, group))
            scores |= {name: TaskScores.from_dict(data) for name, data in entry["scores"].items()}
            runtime = entry["runtime"]
            nodes.update(entry["nodes"])
        return scores, runtime, sorted(nodes)

    def _score_task(self, task: str, subject: Subject, group: WorkerGroup) -> dict[str, Any]:
        options = self._options(subject)
        score = self._score_builtin if task in BUILTIN_TASKS else self._score_harness
        with self._open_subject(subject) as target:
            runtime = group.call(Worker.describe, target, options)
            scores = score(task, group, target, options)
        return {"runtime": runtime, "nodes": sorted(group.used), "scores": {n: s.to_dict() for n, s in scores.items()}}

    def _score_harness(self, task: str, group: WorkerGroup, target: Target, options: RuntimeOptions) -> Scores:
        from woqtool.gate.harness_proxy import score_task

        settings = self._portable_settings(task)

        def ask(kind: str, asked: list[Any]) -> list[Any]:
            count = min(_shards(group, sum(len(str(arguments)) for arguments in asked)), len(asked))
            parts = [asked[len(asked) * i // count : len(asked) * (i + 1) // count] for i in range(count)]
            config = target.generation_config(self.model) if kind == "generate_until" else None
            answer = functools.partial(group.call, Worker.answer, target, options, task, settings, config, kind)
            return list(itertools.chain.from_iterable(parallel_map(answer, parts, min(count, group.size))))

        def ask_new(kind: str, asked: list[Any]) -> list[Any]:
            keys = [xxhash.xxh3_128_hexdigest(repr([scorer, kind, arguments]).encode()) for arguments in asked]
            new = [index for index, key in enumerate(keys) if key not in self._answered]
            answers = ask(kind, [asked[index] for index in new]) if new else []
            self._answered |= {keys[index]: answer for index, answer in zip(new, answers, strict=True)}
            return [self._answered[key] for key in keys]

        scorer = repr([target.identity(self._cache), group.signature, options, task])
        tokenizer = target.tokenizer(options) if settings.chat else None  # This process writes the chat prompts.
        if tokenizer and not tokenizer.chat_template:
            raise InputError("The model has no chat template. Leave out `chat`.")
        harness = self._tasks.harness(task)
        # A task that samples repeats each request to get different answers, so those answers can't be reused.
        asker = ask_new if self.sample_sizes.is_sequential(task) and not harness.repeats else ask
        return score_task(harness, settings, asker, tokenizer, alone=self._executor.width == 1)

    def _score_builtin(self, task: str, group: WorkerGroup, target: Target, options: RuntimeOptions) -> Scores:
        model, data = self._float_model, self._tasks.data(task)
        settings = self._portable_settings(task)
        characters = len(str(data))
        most = (
            4 * (options.context or WINDOW_TOKENS) * (settings.limit_of(task) or characters)
        )  # about 4 characters a token
        count = _shards(group, min(characters, most))
        arguments = (target, options, model, model.identity(self._cache), task, data, settings)
        compare = functools.partial(group.call, Worker.compare, *arguments)
        return {task: summarize(parallel_map(compare, [(i, count) for i in range(count)], min(count, group.size)))}


def _shards(group: WorkerGroup, characters: int) -> int:
    return 1 if group.size == 1 else -(-characters // SHARD_CHARACTERS)
