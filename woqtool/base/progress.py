"""Progress bars and notices, on standard error."""

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

from woqtool.base.text import for_terminal, human_seconds

LOG_INTERVAL_SECONDS = 15

# rich's markup is off, since a model's name or a path could be mistaken for it.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
logger = logging.getLogger("woqtool")


def notice(message: str) -> None:
    logger.warning(message)


@functools.cache
def notice_once(message: str) -> None:
    notice(message)


def status(message: str) -> None:
    stderr.print(for_terminal(message), style="dim")


@contextmanager
def progress(description: str, total: float, logged: bool = True) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the bar. Off a terminal, a line is printed now and then instead, if `logged`."""
    description = for_terminal(description)
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=not stderr.is_terminal)
    task = bar.add_task(description, total=total)
    started = latest = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal latest
        bar.advance(task, amount)
        if logged and bar.disable and time.monotonic() - latest > LOG_INTERVAL_SECONDS:
            latest, percent = time.monotonic(), bar.tasks[0].percentage
            left = f", {human_seconds((latest - started) * (100 / percent - 1))} left" if percent else ""
            stderr.print(f"{description}: {percent:.0f}%{left}")

    with bar:
        yield advance
