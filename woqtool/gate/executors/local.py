"""The executor that does a run's work in this process."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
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
        return _OneWorker(self._worker, self._worker.signature(options, solver_device))

    def close(self) -> None:
        """There is nothing to stop."""


@dataclass
class _OneWorker:
    worker: Worker
    signature: dict[str, Any]
    size: int = 1
    used: set[str] = field(default_factory=set)

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        return method(self.worker, *arguments)

    def produce(self, method: Callable[..., None], output: Path, *arguments: Any) -> None:
        method(self.worker, output, *arguments)
