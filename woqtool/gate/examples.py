"""What a person can judge by eye: the passages that moved most, and the answers that changed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from woqtool.evaluation import chat_fidelity
from woqtool.evaluation.scores import Record, Scores, TaskScores

SHOWN = 3  # of each kind, for each task
SHOWN_CHARACTERS = 200

# The greedy answers to some of a task's passages, given their records.
Answerer = Callable[[str, list[Record]], list[str]]


def moved_passages(scores: Scores, baseline: Scores) -> list[dict[str, Any]]:
    moved = []
    for task in (task for task in scores if task in baseline):
        name, places = _largest_losses(scores[task], baseline[task], binary=False)
        own, other = (_of_each(side[task], name) for side in (scores, baseline))
        moved += [
            _example(task, place, scores[task]) | {"metric": name, "baseline": other[place], "value": own[place]}
            for place in places
        ]
    return moved


def changed_answers(scores: Scores, baseline: Scores, ours: Answerer, theirs: Answerer) -> list[dict[str, Any]]:
    """Those that turned wrong, and in a chat those where the two models differ most."""
    changed = []
    for task in (task for task in scores if task in baseline):
        _, places = _largest_losses(scores[task], baseline[task], binary=task != chat_fidelity.TASK)
        records = [scores[task].records[place] for place in places]
        if places and "answer" in records[0]:
            answers = [[side[task].records[place]["answer"] for place in places] for side in (baseline, scores)]
        else:
            answers = [ask(task, records) if places else [] for ask in (theirs, ours)]
        changed += [
            _example(task, place, scores[task]) | {"baseline": _start(before), "answer": _start(after)}
            for place, before, after in zip(places, *answers, strict=True)
            if before != after
        ]
    return changed


def _largest_losses(scores: TaskScores, baseline: TaskScores, binary: bool) -> tuple[str, list[int]]:
    """By the task's first metric of that kind: right or wrong, or graded."""
    for name, metric in scores.metrics.items():
        own, other = metric.samples, baseline.metrics[name].samples if name in baseline.metrics else None
        if not own or not other or not len(own.totals) == len(other.totals) == len(scores.records):
            continue
        if (own.is_binary and other.is_binary) == binary:
            losses = (own.totals - other.totals) / np.maximum(own.weights, 1) * (-1 if metric.higher_is_better else 1)
            return name, [int(place) for place in np.argsort(-losses, kind="stable")[:SHOWN] if losses[place] > 0]
    return "", []


def _of_each(scores: TaskScores, name: str) -> list[float]:
    samples = scores.metrics[name].samples if name else None
    return samples.of_each() if samples else []


def _example(task: str, place: int, scores: TaskScores) -> dict[str, Any]:
    prompt = " ".join(scores.records[place]["prompt"].split())
    shown = prompt if len(prompt) <= SHOWN_CHARACTERS else f"…{prompt[-SHOWN_CHARACTERS:].split(' ', 1)[-1]}"
    return {"task": task, "passage": scores.records[place]["passage"], "prompt": shown}


def _start(answer: str) -> str:
    answer = " ".join(answer.split())
    return answer if len(answer) <= SHOWN_CHARACTERS else f"{answer[:SHOWN_CHARACTERS]}…"
