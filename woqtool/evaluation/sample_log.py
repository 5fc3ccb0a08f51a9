"""Writes the file of `--log-samples`, which has a line of JSON for each passage."""

from collections.abc import Mapping
from pathlib import Path

from woqtool.base.owned import OwnedFiles
from woqtool.base.text import to_json
from woqtool.evaluation.scores import TaskScores


def require_log_path(path: Path) -> None:
    """Raises unless the path is free or holds an unchanged log. By mistake it may name the data or the checkpoint."""
    _log_file(path).require_free([path.resolve().name])


def _log_file(path: Path) -> OwnedFiles:
    folder = path.resolve().parent if path.is_symlink() or path.name == ".." else path.parent
    return OwnedFiles(folder, path.resolve().name, "give --log-samples another path")


def write_log(path: Path, scores: Mapping[str, TaskScores], baseline: Mapping[str, TaskScores]) -> None:
    lines = []
    for task, task_scores in scores.items():
        others = baseline[task].log() if task in baseline else []
        for index, record in enumerate(task_scores.log()):
            line = {"task": task} | record
            if len(others) == len(task_scores.records):
                line["baseline"] = {k: v for k, v in others[index].items() if k not in ("passage", "prompt", "target")}
            lines.append(to_json(line, indent=None) + "\n")
    with _log_file(path).writing() as folder:
        (folder / path.resolve().name).write_bytes("".join(lines).encode())
