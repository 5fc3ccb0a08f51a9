"""Examples for a person to read: the passages whose scores lost most, and the answers that changed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from woqtool.evaluation import chat_fidelity, long_fidelity
from woqtool.evaluation.scores import Record, Scores, TaskScores

SHOWN = 3  # examples of each kind, for each task
SHOWN_CHARACTERS = 200

# Returns a model's greedy answers, given a task's name and the records of some of its passages.
Answerer = Callable[[str, list[Record]], list[str]]


def moved_passages(scores: Scores, baseline: Scores) -> list[dict[str, Any]]:
    moved = []
    for task in (task for task in scores if task in baseline):
        name, places = _largest_losses(scores[task], baseline[task], binary=False)
        if places and (ours := scores[task].metrics[name].samples) and (theirs := baseline[task].metrics[name].samples):
            own, other = ours.of_each(), theirs.of_each()
            for place in places:
                values = {"metric": name, "baseline": other[place], "value": own[place]}
                moved.append(_example(task, place, scores[task]) | values)
    return moved


def changed_answers(scores: Scores, baseline: Scores, ours: Answerer, theirs: Answerer) -> list[dict[str, Any]]:
    """Returns answers that turned wrong. For chat_fidelity, returns those on which the two models differ most."""
    changed = []
    for task in (task for task in scores if task in baseline):
        _, places = _largest_losses(scores[task], baseline[task], binary=task != chat_fidelity.TASK)
        if not places or task == long_fidelity.TASK:
            continue
        records = [scores[task].records[place] for place in places]
        answers = [
            [side.records[place]["answer"] for place in places]
            if side.records and "answer" in side.records[0]
            else ask(task, records)
            for side, ask in ((baseline[task], theirs), (scores[task], ours))
        ]
        for place, before, after in zip(places, *answers, strict=True):
            if before != after:
                shown = {"baseline": _shortened(before), "answer": _shortened(after)}
                changed.append(_example(task, place, scores[task]) | shown)
    return changed


def _largest_losses(scores: TaskScores, baseline: TaskScores, binary: bool) -> tuple[str, list[int]]:
    """Returns the first binary metric (or graded, if not `binary`), and the indices of passages that lost most."""
    for name, metric in scores.metrics.items():
        own, other = metric.samples, baseline.metrics[name].samples if name in baseline.metrics else None
        if not own or not other or not len(own.totals) == len(other.totals) == len(scores.records):
            continue
        if (own.is_binary and other.is_binary) == binary:
            losses = (own.totals - other.totals) / np.maximum(own.weights, 1) * (-1 if metric.higher_is_better else 1)
            return name, [int(place) for place in np.argsort(-losses, kind="stable")[:SHOWN] if losses[place] > 0]
    return "", []


def _example(task: str, place: int, scores: TaskScores) -> dict[str, Any]:
    prompt = " ".join(scores.records[place]["prompt"].split())
    shown = prompt if len(prompt) <= SHOWN_CHARACTERS else f"…{prompt[-SHOWN_CHARACTERS:].split(' ', 1)[-1]}"
    return {"task": task, "passage": scores.records[place]["passage"], "prompt": shown}


def _shortened(answer: str) -> str:
    answer = " ".join(answer.split())
    return answer if len(answer) <= SHOWN_CHARACTERS else f"{answer[:SHOWN_CHARACTERS]}…"
