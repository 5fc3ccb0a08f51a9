"""The thread that runs the model, by stepping the scheduler."""

import threading
from typing import cast

from woqtool.base.progress import notice
from woqtool.engines.kv_cache import PrefixCache
from woqtool.engines.scheduler import Scheduler
from woqtool.engines.speculation.speculator import take_counts
from woqtool.server.choice import Choice
from woqtool.server.errors import busy, internal
from woqtool.server.model import ServedModel

PREFIXES_PER_SEQUENCE = 2


class Batcher(threading.Thread):
    def __init__(self, model: ServedModel, max_queue: int) -> None:
        super().__init__(name="batcher", daemon=True)
        self._metrics, self._speculator = model.metrics, model.speculator
        self.capacity = model.limits.sequences + max_queue
        prefixes = PrefixCache(PREFIXES_PER_SEQUENCE * model.limits.sequences)
        self._scheduler = Scheduler(model.backend, model.limits, prefixes, model.speculator)
        self._abandoned: list[Choice] = []
        self._woken = threading.Event()
        self._is_closed = False
        self._metrics.running.set_function(lambda: len(self._scheduler.running))
        self._metrics.waiting.set_function(lambda: len(self._scheduler.waiting))

    def submit(self, choices: list[Choice]) -> None:
        """Queues all of the choices, or raises ApiError and queues none. Only the event loop's thread may call it."""
        if len(self._scheduler) + len(choices) > self.capacity:
            raise busy("The queue is full.")
        self._scheduler.waiting.extend(choices)
        self._woken.set()

    def abandon(self, choices: list[Choice]) -> None:
        """Marks the choices to be cancelled before the next step, unless they have ended."""
        self._abandoned += choices
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()
        self.join()

    def run(self) -> None:
        while not self._is_closed:
            if not len(self._scheduler):
                self._woken.wait()
            self._woken.clear()
            try:
                while self._abandoned:
                    self._scheduler.cancel(self._abandoned.pop())
                self._scheduler.step()
            except Exception as error:
                notice(f"{internal(error)} The requests that were running have failed.")
                for choice in self._scheduler.abort():
                    cast(Choice, choice).send(internal(error))
            self._metrics.kv_bytes.set(self._scheduler.kv_bytes)
            for outcome, count in take_counts(self._speculator).items():
                self._metrics.guesses[outcome].inc(count)
