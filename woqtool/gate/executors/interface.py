"""The interface between a run and the workers that do its work."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from woqtool.runtime.options import RuntimeOptions

T = TypeVar("T")
R = TypeVar("R")


class GroupLost(Exception):
    """Every worker of a group is lost. The executor may still have another group."""


@dataclass(frozen=True)
class WorkerGroup:
    """Workers that give identical results.

    `call(method, *arguments)` calls a method of Worker on a free worker, after sending the files of each Target or Path
    argument. With the keyword `output`, the file that the method writes is copied back to that path.
    """

    call: Callable[..., Any]
    signature: dict[str, Any]  # everything about their machines that decides a result
    size: int = 1
    used: set[str] = field(default_factory=set)  # the names of the nodes that have done work for this group


class Executor(Protocol):
    width: int  # how many variants can run at once

    def group(self, options: RuntimeOptions, job: Hashable, solver_device: str = "cpu") -> WorkerGroup:
        """Returns workers for `options`, of the same kind for the same `job`. Raises Lacking if none is suitable."""


def parallel_map(work: Callable[[T], R], items: Iterable[T], width: int) -> list[R]:
    """Maps `work` over `items` in order, on `width` threads. Ctrl-C doesn't wait: closing the executor ends them."""
    if width == 1:
        return list(map(work, items))
    threads = ThreadPoolExecutor(width)
    try:
        return list(threads.map(work, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
