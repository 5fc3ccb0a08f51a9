"""The thread that runs the model: it lets choices in as there is room, and steps the scheduler."""

import threading
import time
from collections import deque

from woqtool.base.progress import notice
from woqtool.engines.kv_cache import PrefixCache
from woqtool.engines.scheduler import Scheduler
from woqtool.server.choice import Choice
from woqtool.server.errors import ApiError, internal
from woqtool.server.metrics import Metrics
from woqtool.server.model import ServedModel

PREFIXES_PER_SEQUENCE = 2


class Batcher:
    def __init__(self, model: ServedModel, max_queue: int, metrics: Metrics) -> None:
        self._model, self._metrics = model, metrics
        self.capacity = model.max_sequences + max_queue
        self._prefixes = PrefixCache(PREFIXES_PER_SEQUENCE * model.max_sequences)
        self._scheduler = Scheduler(model.backend, self._prefixes if model.keeps_prefixes else None)
        self._waiting: deque[Choice] = deque()
        self._running: dict[Choice, int] = {}  # with the most bytes that each one's cache can come to take
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="batcher", daemon=True)
        self._thread.start()
        metrics.running.set_function(lambda: len(self._running))
        metrics.waiting.set_function(lambda: len(self._waiting))

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, choices: list[Choice]) -> None:
        """All of them, or none."""
        with self._changed:
            if len(self._running) + len(self._waiting) + len(choices) > self.capacity:
                raise ApiError("The queue is full. Try again shortly.", status=429, code="rate_limit_exceeded")
            self._waiting += choices
            self._changed.notify()

    def abandon(self, choices: list[Choice]) -> None:
        with self._changed:
            for choice in choices:
                choice.is_abandoned = True
                if choice in self._waiting:
                    self._waiting.remove(choice)
                    choice.release()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._running or self._is_closed)
                if self._is_closed:
                    return
            try:
                self._step()
            except Exception as error:
                notice(f"{internal(error)} The requests that were running have failed.")
                self._scheduler.running, self._prefixes.prefixes = [], []
                for choice in list(self._running):
                    choice.fail(internal(error))
                    self._remove(choice)
            self._metrics.kv_bytes.set(self._kv_bytes())

    def _step(self) -> None:
        for choice in [choice for choice in self._running if choice.is_abandoned]:
            self._scheduler.cancel(choice)
            self._remove(choice)
        self._admit()
        before = {choice: len(choice.new_tokens) for choice in self._running}
        ended = self._scheduler.step(self._model.step_tokens)
        for choice, count in before.items():
            if len(choice.new_tokens) > count:
                self._metrics.generated_tokens.inc()
                if count == 0:
                    self._metrics.first_token.observe(time.monotonic() - choice.created)
            if choice in ended:
                self._remove(choice)
        self._drop_prefixes()

    def _admit(self) -> None:
        """In order, and no sooner than a prompt can be read: by then an earlier one may have its start."""
        model, cache_bytes = self._model, self._model.backend.cache_bytes
        while len(self._running) < model.max_sequences:
            if sum(choice.pending for choice in self._running if not choice.new_tokens) >= model.step_tokens:
                return
            with self._changed:
                if not self._waiting:
                    return
                needed = cache_bytes(self._waiting[0].longest)
                if needed > (room := model.kv_memory - sum(self._running.values())):
                    return
                choice = self._waiting.popleft()
                self._running[choice] = needed
            self._scheduler.add(choice)
            if choice.cache and cache_bytes(choice.cache.capacity) > room:  # a copy of a longer one's
                choice.cache = None
            self._running[choice] = max(needed, cache_bytes(choice.cache.capacity) if choice.cache else 0)
            self._drop_prefixes()
            choice.reused = choice.cached
            self._metrics.prompt_tokens.inc(len(choice.tokens))
            self._metrics.cached_tokens.inc(choice.reused)

    def _remove(self, choice: Choice) -> None:
        del self._running[choice]
        choice.release()

    def _kv_bytes(self) -> int:
        kept = (self._model.backend.cache_bytes(prefix.cache.capacity) for prefix in self._prefixes.prefixes)
        return sum(kept) + sum(self._running.values())

    def _drop_prefixes(self) -> None:
        while self._prefixes.prefixes and self._kv_bytes() > self._model.kv_memory:
            self._prefixes.drop_oldest()
