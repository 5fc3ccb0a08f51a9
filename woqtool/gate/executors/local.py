"""A run's work, done in this process."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from woqtool.base.cache import Cache
from woqtool.gate.executors.interface import R, WorkerGroup
from woqtool.gate.executors.worker import Worker
from woqtool.runtime.options import RuntimeOptions


class LocalExecutor:
    width = 1

    def __init__(self, store: Cache) -> None:
        self._worker = Worker(store)

    def group(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> WorkerGroup:
        return _OneWorker(self._worker, self._worker.offer(options, solver_device))

    def close(self) -> None:
        """There is nothing to stop."""


class _OneWorker:
    size = 1

    def __init__(self, worker: Worker, signature: dict[str, Any]) -> None:
        self._worker = worker
        self.signature = signature
        self.used: set[str] = set()

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        return method(self._worker, *arguments)

    def produce(self, method: Callable[..., None], output: Path, *arguments: Any) -> None:
        method(self._worker, output, *arguments)
