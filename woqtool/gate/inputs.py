"""A run's tasks and calibration text, each identified by a digest of its content. When nothing has changed, the cache
identifies them without importing torch or lm-eval."""

import functools
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from woqtool.base.cache import Cache, folder_digest
from woqtool.base.files import Watch, file_digest
from woqtool.calibration.text import is_file_name
from woqtool.data.files import find_data
from woqtool.evaluation.builtin import BUILTIN_TASKS, read_data
from woqtool.evaluation.settings import EvalSettings
from woqtool.locations.hub import dataset_commit
from woqtool.pipeline.settings import SELF

if TYPE_CHECKING:
    from woqtool.evaluation.harness import HarnessTask
    from woqtool.evaluation.task_index import Tasks

LM_EVAL = threading.Lock()  # lm-eval keeps state in its task objects and in globals, so threads take turns.


def calibration_digest(calibration: str) -> str | None:
    if calibration == SELF:
        return None
    if is_file_name(calibration):
        return file_digest(Path(calibration))
    return dataset_commit(calibration.partition(":")[0])


class TaskSet:
    def __init__(self, settings: EvalSettings, cache: Cache, watch: Watch) -> None:
        self.settings = settings
        self._watch = watch
        for path in settings.include_path.rglob("*") if settings.include_path else ():
            if path.is_file() and "__pycache__" not in path.parts:
                watch.add(path)
        self._cache = cache
        self._loaded: dict[str, HarnessTask] = {}
        self.data = functools.cache(self._read_builtin)
        self.digest = functools.cache(self._compute_digest)
        self._included = settings.include_path and folder_digest(settings.include_path)

    @functools.cached_property
    def _index(self) -> "Tasks":
        from woqtool.evaluation.harness import find_tasks

        return find_tasks(self.settings)

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        """The metrics of each lm-eval task, and its leaf tasks with their data sets on the Hub."""

        def look_up(name: str) -> dict[str, Any]:
            metrics, leaves = self._index.metric_names(name), self._index.leaves(name)
            return {"metrics": metrics, "leaves": {leaf: self._index.hub_dataset(leaf) for leaf in leaves}}

        key = ["tasks", self.settings.tasks, sorted(self.settings.data), self._included]
        names = self.settings.harness_tasks
        return self._cache.value(key, lambda: {name: look_up(name) for name in names}) if names else {}

    def metric_names(self) -> dict[str, list[str] | None]:
        names = {task: metrics for facts in self._facts.values() for task, metrics in facts["metrics"].items()}
        return names | {name: list(BUILTIN_TASKS[name].metrics) for name in self.settings.builtin_tasks}

    def owners(self) -> dict[str, str]:
        """Maps each scored name, which may be a member of an lm-eval group, to the recipe's task that contains it."""
        members = {name: task for task, facts in self._facts.items() for name in (*facts["metrics"], *facts["leaves"])}
        return members | {task: task for task in self.settings.tasks}

    def _read_builtin(self, name: str) -> Any:
        if path := find_data(name, self.settings.data):
            self._watch.add(path)
        return read_data(name, self.settings)

    def harness(self, name: str) -> "HarnessTask":
        from woqtool.evaluation.harness import HarnessTask

        with LM_EVAL:
            if name not in self._loaded:
                self._loaded[name] = HarnessTask(name, self._index, self.settings)
        return self._loaded[name]

    def _compute_digest(self, name: str) -> str:
        """Returns a digest of a task's data and limit. It is the same on every machine, so locks record it."""
        settings = self.settings
        if name in settings.builtin_tasks:
            parts = [self.data(name), settings.limit_of(name), False]
        else:
            parts = [self._records_digest(name), settings.limit_of(name), settings.chat]
        parts += [settings.thinking] if settings.thinking else []
        return xxhash.xxh3_64_hexdigest(repr(parts).encode())

    def key(self, name: str) -> list[object]:
        """Returns a cache key of everything that decides a task's scores, except the model."""
        return [name, self.digest(name), self.settings.batch_size, self.settings.thinking, self._included]

    def _records_digest(self, name: str) -> str:
        settings = self.settings
        origins = [self._origin(leaf, path) for leaf, path in self._facts[name]["leaves"].items()]
        if self._included or None in origins:
            return self.harness(name).digest()
        key = ["data", name, origins, settings.limit_of(name), settings.num_fewshot, settings.allow_code]
        return self._cache.value(key, lambda: self.harness(name).digest())

    def _origin(self, leaf: str, dataset: str | None) -> str | None:
        """Identifies a task's data without loading it, by the file's digest or by the commit on the Hub."""
        if path := find_data(leaf, self.settings.data):
            self._watch.add(path)
            return f"{path.suffix.lower()} {file_digest(path)}"
        return dataset_commit(dataset) if dataset else None
