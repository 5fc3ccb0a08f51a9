"""Runs an lm-eval task here, on answers from workers. So any task can be sharded, and nodes need none of its data."""

from collections.abc import Callable
from typing import Any

from woqtool.evaluation.harness import HarnessTask
from woqtool.evaluation.harness_model import Prompter, request_key
from woqtool.evaluation.scores import TaskScores
from woqtool.evaluation.settings import EvalSettings
from woqtool.gate.inputs import LM_EVAL
from woqtool.tokenization.interface import Tokenizer

# From a kind of request and each one's arguments, to each one's answer and token counts.
Ask = Callable[[str, list[Any]], list[Any]]


class _Unanswered(Exception):
    pass


class _Proxy(Prompter):
    tokenizer_name = "woq"

    def __init__(self, task: str, ask: Ask, tokenizer: Any, waits: bool) -> None:
        super().__init__(tokenizer, task)
        self._ask, self._waits = ask, waits
        self.answers: dict[str, list[Any]] = {}

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return self._answer("loglikelihood", requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[Any]:
        return self._answer("loglikelihood_rolling", requests)

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return self._answer("generate_until", requests)

    def _answer(self, kind: str, requests: list[Any]) -> list[Any]:
        asked = [request.args for request in requests]
        if not self._waits and kind not in self.answers:
            raise _Unanswered(kind, asked)
        answered = self._ask(kind, asked) if self._waits else self.answers[kind]
        self.token_counts |= {request_key(one): counts for one, (_, counts) in zip(asked, answered, strict=True)}
        return [answer for answer, _ in answered]


def score_task(
    task: HarnessTask, settings: EvalSettings, ask: Ask, tokenizer: Tokenizer | None, alone: bool
) -> dict[str, TaskScores]:
    """Unless it is `alone`, a variant leaves lm-eval to others while it waits, and starts again with the answers."""
    proxy = _Proxy(task.name, ask, tokenizer, waits=alone)
    while True:
        try:
            with LM_EVAL:
                return task.score_with(proxy, settings)
        except _Unanswered as wanted:
            kind, asked = wanted.args
        proxy.answers[kind] = ask(kind, asked)
