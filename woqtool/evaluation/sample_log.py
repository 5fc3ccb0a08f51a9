"""`--log-samples`: a line of JSON for each passage."""

import os
from collections.abc import Mapping
from pathlib import Path

from woqtool.errors import InputError
from woqtool.evaluation.scores import TaskScores
from woqtool.files import existing_ancestor, write_text
from woqtool.text import to_json

START = b'{"task": '


def require_log_path(path: Path) -> None:
    """It replaces an earlier log, and nothing else: the path may be that of the data, or of the checkpoint."""
    folder = existing_ancestor(path.parent)
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Can't write {path}. Give --log-samples a file's path in a writable folder.")
    if path.exists():
        with path.open("rb") as file:
            start = file.read(1000)
        if start and not (start.startswith(START) and b', "passage": 0, ' in start):
            raise InputError(f"{path} exists, and is no log of samples. Give --log-samples another path.")


def write_log(path: Path, scores: Mapping[str, TaskScores], baseline: Mapping[str, TaskScores]) -> None:
    lines = []
    for task, task_scores in scores.items():
        others = baseline[task].log() if task in baseline else []
        for index, record in enumerate(task_scores.log()):
            line = {"task": task} | record
            if others:
                line["baseline"] = {k: v for k, v in others[index].items() if k not in ("passage", "prompt", "target")}
            lines.append(to_json(line, indent=None) + "\n")
    write_text(path, "".join(lines))
