"""Gets a run's checkpoints, scores and diagnoses from the executor, once each, and keeps them in the cache."""

import copy
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import xxhash

from woqtool.base.cache import Cache
from woqtool.base.errors import ChangedError, InputError, MachineError
from woqtool.base.option import Function
from woqtool.base.progress import notice
from woqtool.evaluation import chat_fidelity
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.fidelity import WINDOW_TOKENS
from woqtool.evaluation.scores import Record, Scores, TaskScores, runtime_of
from woqtool.evaluation.settings import EvalSettings
from woqtool.evaluation.turns import CONTEXT
from woqtool.gate.executors.interface import Executor, GroupLost, WorkerGroup, parallel_map
from woqtool.gate.executors.worker import Worker
from woqtool.gate.inputs import TaskSet, calibration_digest
from woqtool.gate.launch import LaunchedServer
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

SHARD_CHARACTERS = 100_000  # A shard is about a minute's work for a small model, and a lost worker wastes only one.
MOST_TOGETHER = 16  # Each file of a shared run keeps its activations and its solved weights on disk until the end.

Given = TypeVar("Given", bound=Target)


class Baseline(NamedTuple):
    weights: Quantized | FloatTarget
    options: RuntimeOptions


Subject = Variant | Baseline  # a model that can be scored


def _retry_if_group_lost(method: Function) -> Function:
    """Retries the method whenever its group of workers is lost, until the executor has no other group."""

    @functools.wraps(method)
    def retrying(*arguments: Any) -> Any:
        while True:
            with suppress(GroupLost):
                return method(*arguments)

    return retrying  # type: ignore[return-value]


@dataclass
class Results:
    recipe: Recipe
    tasks: TaskSet
    sample_sizes: SampleSizes
    model: FloatTarget | None
    _cache: Cache
    _executor: Executor
    _local: Executor  # for the variants with `serves`, since a launched server listens only on this machine

    def __post_init__(self) -> None:
        self._answered: dict[str, Any] = {}  # answers to lm-eval's requests, which each larger sample repeats
        self.facts = functools.cache(self._read_facts)
        self._serving = threading.Lock()  # On a cluster, variants are measured on several threads.
        self._made: dict[Path, Quantized] = {}
        self._verify = functools.cache(lambda target: target.verify())
        self._quantizer_group = functools.cache(
            lambda settings: self._executor.group(self.recipe.quantize_options, settings, settings.solver_device)
        )
        self._text_digest = functools.cache(calibration_digest)
        self._effort = functools.cache(self._choose_effort)
        self._pins: defaultdict[Path, ExitStack] = defaultdict(ExitStack)
        self._makes_together = self._executor is self._local  # A cluster gives each file a worker of its own.

    def release(self) -> None:
        """Lets the cache remove the files that were kept for later in this run."""
        for pins in self._pins.values():
            pins.close()

    def for_tasks(self, tasks: TaskSet) -> "Results":
        """Returns Results that share these checkpoints, and score them on other tasks."""
        other = copy.copy(self)
        other.tasks, other.sample_sizes = tasks, SampleSizes(())
        return other

    @_retry_if_group_lost
    def score(
        self, subject: Subject, on_task: Callable[[Scores, dict[str, Any]], None] = lambda *_: None
    ) -> tuple[Scores, dict[str, Any], list[str]]:
        """Returns the scores by task, the runtime that computed them, and the cluster's nodes that did so. `on_task`
        gets the first two after each task, for the report of a run in which a later task fails."""
        group, settings = self._group(subject), self.tasks.settings
        run_key = self._run_key(subject, group)
        source = self.model and self.model.identity(self._cache)  # The source also decides how a GGUF samples.
        scores: Scores = {}
        runtime: dict[str, Any] = {}
        nodes: set[str] = set()
        # The built-in tasks measure the distance from the source, so the source itself skips them.
        for task in settings.harness_tasks if self._is_source(subject.weights) else settings.tasks:
            size = self.sample_sizes.limits.get(task)
            key = ["scores", run_key, self.tasks.key(task), size, self._options(subject, task).context, source]
            entry = self._cache.value(key, functools.partial(self._score_task, task, subject, group))
            scores |= {name: TaskScores.from_dict(data) for name, data in entry["scores"].items()}
            runtime = runtime_of(entry["runtime"], scores)
            on_task(scores, runtime)
            nodes.update(entry["nodes"])
        return scores, runtime, sorted(nodes)

    def answers(self, subject: Subject, task: str, records: list[Record]) -> list[str]:
        is_chat = task == chat_fidelity.TASK
        asked = [self.tasks.data(task)[record["passage"]] if is_chat else record["prompt"] for record in records]
        settings = self._portable_settings(task)
        options = self._options(subject, task)
        key = [asked, settings.thinking, options.context]
        if isinstance(subject, Baseline):
            return self._cached_call(key, Baseline(subject.weights, options), Worker.write_answers, asked, settings)
        with self.serving(subject) as running:
            return self._cached_call(key, replace(running, options=options), Worker.write_answers, asked, settings)

    @contextmanager
    def serving(self, variant: Variant) -> Iterator[Variant]:
        """Yields the variant, with its server running if it has a `launch`."""
        if variant.serves is None:
            yield variant
        elif not isinstance(variant.given, LaunchedServer):
            with self._serving:
                yield variant
        else:
            with (
                self._serving,
                self.open(variant.serves.weights) as file,
                variant.given.running(file, self._float_model) as server,
            ):
                yield replace(variant, given=server)

    def audit_serving(self, variant: Variant) -> dict[str, Any]:
        """Compares a running server with its file, as far as the longest context that the recipe asks for."""
        assert variant.serves is not None
        contexts = [self.recipe.context_of(task) for task in self.recipe.eval.tasks]
        longest = max(filter(None, contexts), default=0)
        context = longest if all(contexts) or longest > CONTEXT else None
        with self.open(variant.serves.weights) as file:
            subject = replace(variant, options=replace(variant.options, context=context))
            return self._cached_call(
                self.facts(variant.serves.weights), subject, Worker.audit_serving, self._float_model, file
            )

    def digests(self, variant: Variant) -> Digests:
        if variant.serves:
            return Digests(checkpoint=self.facts(variant.serves.weights)["digest"], logits=None)
        logits = self._cached_call(None, variant, Worker.logits_digest)
        return Digests(checkpoint=self.facts(variant.weights)["digest"], logits=logits)

    def examine(self, variant: Subject, method: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        """Calls a method of Worker that compares a checkpoint with its float model."""
        return self._cached_call(self._float_model.identity(self._cache), variant, method, self._float_model)

    @_retry_if_group_lost
    def _cached_call(self, key: object, subject: Subject, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of Worker on the subject, and caches the result. `key` must identify the extra `arguments`."""
        group = self._group(subject)

        def run() -> Any:
            with self.open(subject.weights) as target:
                return group.call(method, target, subject.options, *arguments)

        return self._cache.value([method.__name__, self._run_key(subject, group), key], run)

    @_retry_if_group_lost
    def _read_facts(self, weights: QuantizeSettings | Quantized) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            with self.open(weights) as target:
                return asdict(target.facts()) | {"identity": target.identity(self._cache)}

        return self._cache.value(self._key(weights), read) if isinstance(weights, QuantizeSettings) else read()

    def _is_source(self, weights: object) -> bool:
        if self.model is None or not isinstance(weights, FloatTarget):
            return False
        return weights.fingerprint(self._cache) == self.model.fingerprint(self._cache)

    def _group(self, subject: Subject) -> WorkerGroup:
        executor = self._local if isinstance(subject, Variant) and subject.serves else self._executor
        return executor.group(subject.options, subject.weights)

    def _options(self, subject: Subject, task: str) -> RuntimeOptions:
        return replace(subject.options, context=self.recipe.context_of(task))

    def _portable_settings(self, task: str) -> EvalSettings:
        """Returns the settings for a worker: without this machine's paths, and limited to the task's current sample."""
        settings, size = self.tasks.settings, self.sample_sizes.limits.get(task)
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
        is_made = self._cache.path(self._key(settings, fullest), settings.format.suffix).exists()
        return fullest if is_made else self._quantizer_group(settings).call(Worker.effort, self._float_model, settings)

    def _key(self, settings: QuantizeSettings, effort: Effort | None = None) -> list[object]:
        """Returns a checkpoint's cache key. It includes the ISA, so a gate can check that ISAs write equal bytes."""
        files = self._float_model.files  # The file records its source's name and licence.
        model = [self._float_model.identity(self._cache), files.identity, files.licence()]
        text = self._text_digest(settings.calibration) if settings.reads_calibration else None
        effort = effort or self._effort(settings)
        return ["checkpoint", model, text, settings.metadata(), effort, self._quantizer_group(settings).signature]

    def _run_key(self, subject: Subject, group: WorkerGroup) -> list[object]:
        weights, options = subject.weights, subject.options
        if isinstance(weights, FloatTarget):
            return [weights.identity(self._cache), group.signature["build"]]
        return [self.facts(weights)["identity"], group.signature, options.engine, options.kv_dtype]

    @contextmanager
    def open(self, weights: QuantizeSettings | Given) -> Iterator[Quantized | Given]:
        """Yields a given target, or makes a checkpoint in the cache and pins it there while the block runs."""
        if not isinstance(weights, QuantizeSettings):
            self._verify(weights)
            yield weights
            return
        key, suffix = self._key(weights), weights.format.suffix
        with self._cache.pinned(key, suffix) as path:
            self._pins[path].close()  # It may have been made beside another file, and kept until now.
            if any(weights == variant.weights for shipment in self.recipe.shipments for variant in shipment.variants):
                self._pin(weights)
            with self._cache.entry(key, suffix):
                if path not in self._made or not path.exists():
                    try:
                        self._made[path] = open_cached(path)
                    except InputError:  # not made yet, or damaged since
                        self._make(weights, path)
                        self._made[path] = open_cached(path)
            yield self._made[path]

    def _pin(self, settings: QuantizeSettings) -> Path:
        entry = (self._key(settings), settings.format.suffix)
        return self._pins[self._cache.path(*entry)].enter_context(self._cache.pinned(*entry))

    def _ladder(self, settings: QuantizeSettings, path: Path) -> dict[Path, QuantizeSettings]:
        """Returns this file by its path, with those of the recipe that the cache lacks and the same run can make."""
        ladder = {path: settings}
        for other in (variant.quantize for variant in self.recipe.variants if self._makes_together):
            is_wanted = other and other != settings and len(ladder) < MOST_TOGETHER and other.shares_run_with(settings)
            if other and is_wanted and self._effort(other) == self._effort(settings):
                is_made = self._cache.path(self._key(other), other.format.suffix).exists()
                ladder |= {} if is_made else {self._pin(other): other}
        return ladder

    def _make(self, settings: QuantizeSettings, path: Path) -> None:
        text = Path(settings.calibration) if settings.has_text_file else None
        arguments = (text, self.recipe.quantize_options, self._effort(settings))
        call, ladder = self._quantizer_group(settings).call, self._ladder(settings, path)
        try:
            if len(ladder) > 1:
                call(Worker.make_together, self._float_model, ladder, *arguments)
            else:
                call(Worker.make, self._float_model, settings, *arguments, output=path)
            self._cache.require_unchanged()
        except GroupLost:
            self._quantizer_group.cache_clear()
            raise
        except ChangedError:
            for made in ladder:
                made.unlink(missing_ok=True)
            raise
        except (InputError, MachineError) as error:  # The cause may lie with another variant, or with their number.
            if len(ladder) == 1:
                raise
            notice(f"The variants' files are made one at a time, since they can't be made together: {error}")
            self._makes_together = False
            self._make(settings, path)

    def _score_task(self, task: str, subject: Subject, group: WorkerGroup) -> dict[str, Any]:
        score = self._score_builtin if task in BUILTIN_TASKS else self._score_harness
        options = self._options(subject, task)
        with self.open(subject.weights) as target:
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
        harness = self.tasks.harness(task)
        # A task that samples repeats each request to get different answers, so those answers can't be reused.
        asker = ask_new if self.sample_sizes.is_sequential(task) and not harness.repeats else ask
        return score_task(harness, settings, asker, tokenizer, alone=self._executor.width == 1)

    def _score_builtin(self, task: str, group: WorkerGroup, target: Target, options: RuntimeOptions) -> Scores:
        model, data = self._float_model, self.tasks.data(task)
        settings = self._portable_settings(task)
        characters = len(str(data))
        window = 4 * (options.context or WINDOW_TOKENS)  # in characters, at about 4 a token
        count = _shards(group, min(characters, window * (settings.limit_of(task) or characters)))
        count = count if BUILTIN_TASKS[task].is_divisible else 1
        arguments = (target, options, model, model.identity(self._cache), task, data, settings)
        compare = functools.partial(group.call, Worker.compare, *arguments)
        shards = parallel_map(compare, [(index, count) for index in range(count)], min(count, group.size))
        return {task: BUILTIN_TASKS[task].summarize(shards)}


def _shards(group: WorkerGroup, characters: int) -> int:
    return 1 if group.size == 1 else -(-characters // SHARD_CHARACTERS)
