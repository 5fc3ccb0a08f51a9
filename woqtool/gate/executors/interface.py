"""The interface between a run and the workers that do its work."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from woqtool.runtime.options import RuntimeOptions

T = TypeVar("T")
R = TypeVar("R")


class GroupLost(Exception):
    """Every worker of a group is lost. The executor may still have another group."""


class WorkerGroup(Protocol):
    """Workers that give identical results. The files of a Target or Path argument are sent to the worker."""

    signature: dict[str, Any]  # everything about their machines that decides a result
    size: int
    used: set[str]  # the names of the nodes that have done work for this group

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        """Calls a method of Worker on a free worker, and returns its result."""

    def produce(self, method: Callable[..., None], output: Path, *arguments: Any) -> None:
        """Calls a method of Worker that writes the file named by its first argument, and puts that file at `output`."""


class Executor(Protocol):
    width: int  # how many variants can run at once

    def group(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> WorkerGroup:
        """Returns workers for `options`, of the same kind for the same `job`. Raises Lacking if none is suitable."""

    def close(self) -> None: ...


def parallel_map(work: Callable[[T], R], items: Iterable[T], width: int) -> list[R]:
    """Maps `work` over `items` in order, on `width` threads. Ctrl-C doesn't wait: closing the executor ends them."""
    if width == 1:
        return list(map(work, items))
    threads = ThreadPoolExecutor(width)
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
