"""Runs an lm-eval task in this process, and sends only its requests to the workers. So any task can be sharded, and the
nodes need none of its data."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

from woqtool.evaluation.harness import HarnessTask
from woqtool.evaluation.harness_model import Prompter, request_key
from woqtool.evaluation.scores import TaskScores
from woqtool.evaluation.settings import EvalSettings
from woqtool.gate.inputs import LM_EVAL
from woqtool.tokenization.interface import Tokenizer

# Takes a request type and the arguments of each request. Returns each request's answer and token counts.
Ask = Callable[[str, list[Any]], list[Any]]


class _Unanswered(Exception):
    """Interrupts lm-eval, and carries the type and the arguments of the requests that it needs answered."""


class _Proxy(Prompter):
    def __init__(self, task: str, ask: Ask, tokenizer: Any, waits: bool) -> None:
        super().__init__(tokenizer, task)
        self._ask, self._waits = ask, waits
        self.answers: dict[str, list[Any]] = {}

    def _answer(self, kind: str, requests: list[Any]) -> list[Any]:
        asked = [request.args for request in requests]
        if not self._waits and kind not in self.answers:
            raise _Unanswered(kind, asked)
        answered = self._ask(kind, asked) if self._waits else self.answers[kind]
        self.token_counts |= {request_key(one): counts for one, (_, counts) in zip(asked, answered, strict=True)}
        return [answer for answer, _ in answered]

    loglikelihood = partialmethod(_answer, "loglikelihood")
    loglikelihood_rolling = partialmethod(_answer, "loglikelihood_rolling")
    generate_until = partialmethod(_answer, "generate_until")


def score_task(
    task: HarnessTask, settings: EvalSettings, ask: Ask, tokenizer: Tokenizer | None, alone: bool
) -> dict[str, TaskScores]:
    """Scores a task. Unless this variant runs `alone`, it releases lm-eval's lock while the workers answer, and then
    starts the task again with their answers."""
    proxy = _Proxy(task.name, ask, tokenizer, waits=alone)
    while True:
        try:
            with LM_EVAL:
                return task.score_with(proxy, settings)
        except _Unanswered as wanted:
            kind, asked = wanted.args
        proxy.answers[kind] = ask(kind, asked)
