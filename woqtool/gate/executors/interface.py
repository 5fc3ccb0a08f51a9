"""What a run asks of whoever does its work."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from woqtool.runtime.options import RuntimeOptions

T = TypeVar("T")
R = TypeVar("R")


class GroupLost(Exception):
    """None of its workers is left. Another group may be."""


class WorkerGroup(Protocol):
    """Workers that give the same results. Targets and Paths among a call's arguments reach the worker."""

    signature: dict[str, Any]
    size: int
    used: set[str]  # the nodes that have worked for it

    def call(self, method: Callable[..., R], *arguments: Any) -> R:
        """`method` is one of Worker's."""

    def produce(self, method: Callable[..., None], output: Path, *arguments: Any) -> None:
        """The same, for a method that writes the file that is its first argument."""


class Executor(Protocol):
    width: int  # how many variants can run at once

    def group(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> WorkerGroup:
        """The same `job` gets the same kind of workers. Raises Lacking if none has the hardware."""

    def close(self) -> None: ...


def side_by_side(work: Callable[[T], R], items: Iterable[T], width: int) -> list[R]:
    """In order. Ctrl-C doesn't wait for the threads: closing the executor ends them."""
    if width == 1:
        return list(map(work, items))
    threads = ThreadPoolExecutor(width)
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
