"""One choice of a reply: a sequence that sends out what it writes. The scheduler calls it on the batcher's thread."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from woqtool.base.errors import InputError
from woqtool.engines.interface import to_log_probabilities
from woqtool.engines.kv_cache import Sharing
from woqtool.engines.readers import Parts, PlainReader
from woqtool.engines.sampling import SETTINGS, not_finite
from woqtool.engines.scheduler import Sequence
from woqtool.evaluation.batching import logit_chunks
from woqtool.quant.grid import Floats
from woqtool.server.call_readers import StrictCallReader
from woqtool.server.constraints import Constraint
from woqtool.server.errors import ApiError, internal
from woqtool.server.model import ServedModel
from woqtool.server.schema import Request
from woqtool.tokenization.text_stream import TextStream

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class Scored:
    """A token with the model's own log-probabilities, before any penalty, temperature or schema."""

    token: int
    logprob: float | None = None  # None for a prompt's first token
    top: list[tuple[int, float]] = field(default_factory=list)  # (token, log-probability), the likeliest first


@dataclass(frozen=True)
class Delta:
    """What one new token adds to a choice."""

    index: int
    parts: Parts
    scored: list[Scored]
    written: int  # the number of new tokens so far
    finish_reason: str | None


@dataclass(frozen=True)
class Task:
    """What a request asks of each of its choices for one prompt."""

    request: Request
    prompt: list[int]
    sharing: Sharing
    max_tokens: int
    top_count: int | None = None  # the number of alternatives to list, or None for no log-probabilities at all
    echo: str | None = None  # the prompt's text, if the reply starts with it
    constraint: Constraint | None = None
    new_reader: Callable[[], PlainReader] = PlainReader
    one_call: bool = False  # whether the answer ends after its first tool call


class Choice(Sequence):
    def __init__(self, model: ServedModel, task: Task, index: int, seed: int, send: Callable[[Any], object]) -> None:
        """`send` is given each Delta, or the ApiError that ends the choice."""
        request = task.request
        sampling = replace(model.sampling, **request.model_dump(include=set(SETTINGS), exclude_none=True))
        super().__init__(
            list(task.prompt),
            sampling=replace(sampling, top_k=max(sampling.top_k or 0, 0)),
            random=np.random.default_rng([seed, index % request.n]),
            max_new_tokens=max(task.max_tokens, 1),
            scores_prompt=task.echo is not None and task.top_count is not None,
            sharing=task.sharing,
        )
        self._model, self.task, self._index, self.send = model, task, index, send
        self._constraint = task.constraint.copy() if task.constraint else None
        self._reader = task.new_reader()
        self._strict = self._reader if isinstance(self._reader, StrictCallReader) else None
        marked = type(self._reader) is not PlainReader
        self._stream = TextStream(model.engine.tokenizer, task.prompt, request.stop, special=marked)
        self._counts: Counter[int] = Counter()
        self._scored = [Scored(task.prompt[0])] if self.scores_prompt else []
        self._calls = 0
        self._error: ApiError | None = None
        self._created = time.monotonic()

    @property
    def takes_likeliest(self) -> bool:
        return False

    def choose(self, logits: Floats) -> int:
        own = None if self.task.top_count is None else to_log_probabilities(logits[None].copy())[0]
        request = self.task.request
        for token, bias in request.logit_bias.items():
            logits[int(token)] += bias
        if self._counts and (request.presence_penalty or request.frequency_penalty):
            counts = np.array(list(self._counts.values()), np.float32)
            logits[list(self._counts)] -= request.presence_penalty + request.frequency_penalty * counts
        try:
            if constraint := self._strict.constraint if self._strict else self._constraint:
                constraint.apply(logits)
            chosen = super().choose(logits)
        except InputError as error:  # Only this choice fails, and the other sequences go on.
            self._error = error if isinstance(error, ApiError) else internal(error)
            return 0
        self._counts[chosen] += 1
        if own is not None and self.task.max_tokens:
            self._score(own, chosen)
        return chosen

    def on_admitted(self) -> None:
        self._model.metrics.prompt_tokens.inc(len(self.tokens))
        self._model.metrics.cached_tokens.inc(self.reused)

    def on_prompt(self, hidden: Floats) -> None:
        engine = self._model.engine
        for rows in logit_chunks(len(hidden), engine.vocabulary):
            for logprobs in to_log_probabilities(engine.logits(hidden[rows])):
                self._score(logprobs, self.tokens[len(self._scored)])

    def _score(self, logprobs: Floats, token: int) -> None:
        if np.isnan(logprobs[token]):
            self._error = internal(not_finite())
        count = min(self.task.top_count or 0, len(logprobs))
        top = np.argpartition(logprobs, -count)[-count:].tolist() if count > 1 else [int(logprobs.argmax())][:count]
        ranked = sorted(((other, max(float(logprobs[other]), IMPOSSIBLE)) for other in top), key=lambda x: -x[1])
        self._scored.append(Scored(token, max(float(logprobs[token]), IMPOSSIBLE), ranked))

    def append(self, token: int) -> bool:
        """Turns the token into text, sends the delta, and returns whether the choice has ended."""
        is_full = super().append(token)
        task, count = self.task, len(self.new_tokens)
        self._model.metrics.generated_tokens.inc()
        if count == 1:
            self._model.metrics.first_token.observe(time.monotonic() - self._created)
        if self._error:
            self.send(self._error)
            return True
        is_eos = token in self._model.engine.stop_tokens and not task.request.ignore_eos
        has_ended = is_eos or self._model.chat.special.get(token) in task.request.stop
        is_text = task.max_tokens and not has_ended and self._model.chat.is_shown(token)
        text = self._stream.push(token) if is_text else ""
        has_ended |= self._stream.stopped or bool(self._constraint and self._constraint.accept(token))
        if self._strict:
            self._strict.accept(token)
        if is_eos:
            self.sharing = replace(self.sharing, answer_end=len(self.tokens))
        if is_last := has_ended or is_full:
            text += self._stream.finish()
            has_ended |= self._stream.stopped
            if not is_eos:
                self._reader.cut_short()
        parts = self._reader.read(text, is_last)
        if task.one_call and parts.calls:
            parts.calls, has_ended, is_last = parts.calls[:1], True, True
        self._calls += len(parts.calls)
        if task.echo and count == 1:
            parts.content = task.echo + parts.content
        reason = "length"
        if has_ended and task.max_tokens:
            reason = "tool_calls" if self._calls else "stop"
        written = min(count, task.max_tokens)
        self.send(Delta(self._index, parts, self._scored, written, reason if is_last else None))
        self._scored = []
        return is_last
