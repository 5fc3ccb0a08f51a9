"""A run's float models and tasks, each known by its content.

When nothing has changed, the cache identifies them without importing torch or lm-eval.
"""

import threading
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from woqtool.cache import Cache, file_digest, folder_digest, small_file_digests
from woqtool.evaluation import fidelity
from woqtool.evaluation.data import find_data
from woqtool.evaluation.settings import FIDELITY, EvalSettings
from woqtool.files import Watch
from woqtool.methods.text import is_file_name
from woqtool.models import location as locations
from woqtool.models.hub import dataset_commit
from woqtool.pipeline.settings import SELF

if TYPE_CHECKING:
    from woqtool.evaluation.harness import HarnessTask
    from woqtool.evaluation.task_index import Tasks
    from woqtool.models.source import SourceModel

LM_EVAL = threading.Lock()  # it keeps state in its tasks, and in the process


def calibration_digest(calibration: str) -> str | None:
    if calibration == SELF:
        return None
    if is_file_name(calibration):
        return file_digest(Path(calibration))
    return dataset_commit(calibration.partition(":")[0])


class FloatModel:
    def __init__(self, location: locations.Location, cache: Cache) -> None:
        self.location = location
        self._cache = cache

    @cached_property
    def source(self) -> "SourceModel":
        from woqtool.models.source import SourceModel

        return SourceModel(self.location)

    @cached_property
    def small_files(self) -> dict[str, str]:
        return small_file_digests(self.location.small_files())

    @cached_property
    def fingerprint(self) -> str:
        key = ["fingerprint", self.location.state, self.small_files]
        return self._cache.value(key, lambda: self.source.fingerprint())


class TaskSet:
    def __init__(self, settings: EvalSettings, cache: Cache, watch: Watch) -> None:
        self.settings = settings
        self._watch = watch
        for path in settings.include_path.rglob("*") if settings.include_path else ():
            if path.is_file() and "__pycache__" not in path.parts:
                watch.add(path)
        self._cache = cache
        self._loaded: dict[str, HarnessTask] = {}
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
                for name in self.settings.tasks
                if name != FIDELITY
            }

        if self.settings.tasks == (FIDELITY,):
            return {}
        return self._cache.value(["tasks", self.settings.tasks, sorted(self.settings.data), self._included], look_up)

    def metric_names(self) -> dict[str, list[str] | None]:
        names = {task: metrics for facts in self._facts.values() for task, metrics in facts["metrics"].items()}
        return names | ({FIDELITY: list(fidelity.METRICS)} if FIDELITY in self.settings.tasks else {})

    @cached_property
    def text(self) -> str:
        if path := find_data(FIDELITY, self.settings.data):
            self._watch.add(path)
        return fidelity.fidelity_text(self.settings)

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
            parts = [self.text if name == FIDELITY else self._records_digest(name), settings.limit]
            self._digests[name] = xxhash.xxh3_64_hexdigest(repr([*parts, settings.chat and name != FIDELITY]).encode())
        return self._digests[name]

    def key(self, name: str) -> list[object]:
        """All that decides a score, the model apart."""
        return [name, self.digest(name), self.settings.batch_size, self._included]

    def _records_digest(self, name: str) -> str:
        settings = self.settings
        origins = [self._origin(leaf, path) for leaf, path in self._facts[name]["leaves"].items()]
        if self._included or None in origins:
            return self.harness(name).digest()
        key = ["data", name, origins, settings.limit, settings.num_fewshot, settings.allow_code]
        return self._cache.value(key, lambda: self.harness(name).digest())

    def _origin(self, leaf: str, dataset: str | None) -> str | None:
        """What vouches for a task's data without loading it: a file's hash, or a commit on the Hub."""
        if path := find_data(leaf, self.settings.data):
            self._watch.add(path)
            return f"{path.suffix.lower()} {file_digest(path)}"
        return dataset_commit(dataset) if dataset else None
