"""A run's tasks and calibration text, each known by its content.

When nothing has changed, the cache identifies them without importing torch or lm-eval.
"""

import threading
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from woqtool.base.cache import Cache, folder_digest
from woqtool.base.files import Watch, file_digest
from woqtool.calibration.text import is_file_name
from woqtool.data.files import find_data
from woqtool.evaluation.builtin import read_data
from woqtool.evaluation.divergence import METRICS
from woqtool.evaluation.settings import EvalSettings
from woqtool.locations.hub import dataset_commit
from woqtool.pipeline.settings import SELF

if TYPE_CHECKING:
    from woqtool.evaluation.harness import HarnessTask
    from woqtool.evaluation.task_index import Tasks

LM_EVAL = threading.Lock()  # it keeps state in its tasks, and in the process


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
        self._data: dict[str, Any] = {}
        self._digests: dict[str, str] = {}
        self._included = settings.include_path and folder_digest(settings.include_path)

    @cached_property
    def _index(self) -> "Tasks":
        from woqtool.evaluation.harness import find_tasks

        return find_tasks(self.settings)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        """For each of lm-eval's tasks: its metrics, and its leaves with their Hub data sets."""

        def look_up() -> dict[str, Any]:
            index = self._index
            return {
                name: {
                    "metrics": index.metric_names(name),
                    "leaves": {leaf: index.hub_dataset(leaf) for leaf in index.leaves(name)},
                }
                for name in self.settings.harness_tasks
            }

        if not self.settings.harness_tasks:
            return {}
        return self._cache.value(["tasks", self.settings.tasks, sorted(self.settings.data), self._included], look_up)

    def metric_names(self) -> dict[str, list[str] | None]:
        names = {task: metrics for facts in self._facts.values() for task, metrics in facts["metrics"].items()}
        return names | {name: list(METRICS) for name in self.settings.builtin_tasks}

    def owners(self) -> dict[str, str]:
        """The recipe's task for each name that is known to be scored."""
        members = {name: task for task, facts in self._facts.items() for name in (*facts["metrics"], *facts["leaves"])}
        return members | {task: task for task in self.settings.tasks}

    def data(self, name: str) -> Any:
        """Of a built-in task."""
        if name not in self._data:
            if path := find_data(name, self.settings.data):
                self._watch.add(path)
            self._data[name] = read_data(name, self.settings)
        return self._data[name]

    def harness(self, name: str) -> "HarnessTask":
        from woqtool.evaluation.harness import HarnessTask

        with LM_EVAL:
            if name not in self._loaded:
                self._loaded[name] = HarnessTask(name, self._index, self.settings)
        return self._loaded[name]

    def digest(self, name: str) -> str:
        """Of a task's data and how much of it is used. It is the same on any machine, so locks record it."""
        if name not in self._digests:
            settings = self.settings
            if name in settings.builtin_tasks:
                parts = [self.data(name), settings.limit_of(name), False]
            else:
                parts = [self._records_digest(name), settings.limit_of(name), settings.chat]
            parts += [settings.thinking] if settings.thinking else []
            self._digests[name] = xxhash.xxh3_64_hexdigest(repr(parts).encode())
        return self._digests[name]

    def key(self, name: str) -> list[object]:
        """All that decides a score, the model apart."""
        return [name, self.digest(name), self.settings.batch_size, self.settings.thinking, self._included]

    def _records_digest(self, name: str) -> str:
        settings = self.settings
        origins = [self._origin(leaf, path) for leaf, path in self._facts[name]["leaves"].items()]
        if self._included or None in origins:
            return self.harness(name).digest()
        key = ["data", name, origins, settings.limit_of(name), settings.num_fewshot, settings.allow_code]
        return self._cache.value(key, lambda: self.harness(name).digest())

    def _origin(self, leaf: str, dataset: str | None) -> str | None:
        """What vouches for a task's data without loading it: a file's hash, or a commit on the Hub."""
        if path := find_data(leaf, self.settings.data):
            self._watch.add(path)
            return f"{path.suffix.lower()} {file_digest(path)}"
        return dataset_commit(dataset) if dataset else None
