"""Who does a run's work. Here that is this process; gate/cluster.py makes it the nodes of a Ray cluster."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from woqtool.cache import Cache
from woqtool.engine.runtime import RuntimeOptions
from woqtool.gate.worker import Worker

T = TypeVar("T")
R = TypeVar("R")


class TeamLost(Exception):
    """None of its workers is left. Another team may be."""


class Team(Protocol):
    """Workers that give the same results. Paths and Locations among a call's arguments reach the worker."""

    signature: dict[str, Any]
    size: int
    used: set[str]  # the nodes that have worked for it

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        """`method` is one of Worker's."""

    def produce(self, method: Callable[..., None], output: Path, *arguments: Any) -> None:
        """The same, for a method that writes the file that is its first argument."""


class Crew(Protocol):
    width: int  # how many variants can run at once

    def team(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> Team:
        """The same `job` gets the same kind of workers. Raises Lacking if none has the hardware."""

    def close(self) -> None: ...


class LocalCrew:
    width = 1

    def __init__(self, store: Cache) -> None:
        self._worker = Worker(store)

    def team(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> Team:
        return _Alone(self._worker, self._worker.offer(options, solver_device))

    def close(self) -> None:
        """There is nothing to stop."""


class _Alone:
    size = 1

    def __init__(self, worker: Worker, signature: dict[str, Any]) -> None:
        self._worker = worker
        self.signature = signature
        self.used: set[str] = set()

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        return method(self._worker, *arguments)

    def produce(self, method: Callable[..., None], output: Path, *arguments: Any) -> None:
        method(self._worker, output, *arguments)


def side_by_side(work: Callable[[T], R], items: Iterable[T], width: int) -> list[R]:
    """In order. Ctrl-C doesn't wait for the threads: closing the crew ends them."""
    if width == 1:
        return list(map(work, items))
    threads = ThreadPoolExecutor(width)
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
