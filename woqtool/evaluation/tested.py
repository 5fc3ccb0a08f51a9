"""Describes what a task's scores rest on: which data, how much of it, and the longest context."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from woqtool.base.text import some_of
from woqtool.data.files import find_data
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.scores import Scores, TaskScores

Tested = dict[str, dict[str, Any]]  # by task: `data`, `passages`, `tokens` and `longest`


def what_was_tested(scores: Scores, files: Mapping[str, Path]) -> Tested:
    """Describes each task's data. The user's `files` are named without their folders, since results get published."""
    return {
        name: {
            "data": _data_name(name, task, files),
            "passages": task.passages,
            "tokens": task.tokens,
            "longest": task.longest,
        }
        for name, task in scores.items()
    }


def _data_name(name: str, task: TaskScores, files: Mapping[str, Path]) -> str:
    defaults = {name: BUILTIN_TASKS[name].default_data} if name in BUILTIN_TASKS else task.datasets
    names = [path.name if (path := find_data(leaf, files)) else default for leaf, default in defaults.items()]
    return some_of(list(dict.fromkeys(names)))
