"""Finds lm-eval's tasks by name. No other module of woq uses lm-eval's private modules."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from woqtool.base.errors import InputError, nearest
from woqtool.evaluation.builtin import BUILTIN_TASKS

TaskConfig = dict[str, Any]


class Tasks:
    def __init__(self, names: Collection[str], include_path: Path | None) -> None:
        # Reading all of lm-eval's task files takes 8 s, and most tasks are in a file of their own name.
        self._manager = TaskManager(include_path=include_path, include_defaults=False)
        self._index = self._manager.task_index
        for name in set(names) - self._index.keys():
            if entry := _entry_by_file_name(name):
                self._index[name] = entry
        if not all(leaf in self._index for name in names for leaf in self.leaves(name)):
            self._manager = TaskManager(include_path=include_path)
            self._index = self._manager.task_index
        for name in names:
            if name not in self._index:
                raise InputError(
                    f"There is no task {name!r}. The nearest are {nearest(name, [*self._index, *BUILTIN_TASKS])}."
                )

    def leaves(self, name: str) -> Iterator[str]:
        """Yields the tasks in a group or a tag, or the task itself."""
        entry = self._index.get(name)
        if entry is None or entry.kind in (Kind.TASK, Kind.PY_TASK):
            yield name
            return
        for member in sorted(entry.tags) if entry.kind is Kind.TAG else entry.cfg.get("task", ()):
            yield from self._member_leaves(member)

    def _member_leaves(self, member: str | TaskConfig) -> Iterator[str]:
        if isinstance(member, str):
            yield from self.leaves(member)
        elif isinstance(member.get("task"), list):
            for inner in member["task"]:
                yield from self._member_leaves(inner)
        elif name := member.get("task") or member.get("group"):
            yield from self.leaves(name)
        else:
            raise InputError(f"A group has a member that is neither a task nor a group: {member}. Choose another.")

    def config(self, leaf: str) -> TaskConfig:
        """Returns a task's config without importing its code. It is empty for a task that a group defines inline."""
        return self._index[leaf].cfg or {} if leaf in self._index else {}

    def hub_dataset(self, leaf: str) -> str | None:
        """Returns the Hub data set that a task fetches, or None if its data is local."""
        config = self.config(leaf)
        path = config.get("dataset_path")
        if not path and "class" in config:
            path = getattr(load_yaml(self._index[leaf].yaml_path)["class"], "DATASET_PATH", None)
        local = not path or Path(path).exists() or "data_files" in (config.get("dataset_kwargs") or {})
        return None if local else path

    def metric_names(self, name: str) -> dict[str, list[str] | None]:
        """Returns the metrics that each task and group in `name` will report, or None where only a run can show."""
        names = {leaf: _metric_names(self.config(leaf)) for leaf in self.leaves(name)}
        pending = [name]
        while pending:
            entry = self._index.get(pending.pop())
            if entry is not None and entry.kind is Kind.GROUP:
                declared = entry.cfg.get("aggregate_metric_list") or []
                declared = [declared] if isinstance(declared, dict) else declared
                names[entry.name] = (
                    None if any("filter_list" in d for d in declared) else [d["metric"] for d in declared]
                )
                members = entry.cfg.get("task", ())
                pending += [member for member in members if isinstance(member, str)]
                names |= {m["group"]: None for m in members if isinstance(m, dict) and "group" in m}
        return names

    def override(self, leaf: str, changes: TaskConfig) -> None:
        entry = self._index.get(leaf)
        if entry is None or entry.kind is Kind.PY_TASK:
            raise InputError(f"{leaf} loads its data in its own way, so it can't take a file. Use the Hub's data.")
        self._index[leaf] = Entry(leaf, entry.kind, None, self.whole_config(leaf) | changes, entry.tags)

    def whole_config(self, leaf: str) -> TaskConfig:
        """Returns the task's config with its Python functions imported."""
        entry = self._index.get(leaf)
        return load_yaml(entry.yaml_path) if entry and entry.yaml_path else self.config(leaf)

    def load(self, name: str) -> Any:
        """Builds the task, and so reads its data."""
        return self._manager.load([name])


def _metric_names(config: TaskConfig) -> list[str] | None:
    metrics = [entry.get("metric") for entry in config.get("metric_list") or ()]
    if not metrics or "class" in config or any(not isinstance(m, str) or "." in m for m in metrics):
        return None
    filters = [entry["name"] for entry in config.get("filter_list") or [{"name": "none"}]]
    return [metric if name == "none" else f"{metric},{name}" for metric in metrics for name in filters]


def _entry_by_file_name(name: str) -> Any | None:
    if not name.replace("-", "_").isidentifier():
        return None
    root = Path(lm_eval.tasks.__file__).parent
    for path in (root / name / f"{name}.yaml", *root.glob(f"*/{name}.yaml")):
        if path.is_file() and (config := load_yaml(path, resolve_func=False)).get("task") == name:
            found: dict[str, Any] = {}
            TaskIndex.process_cfg(config, path, found)
            return found[name]
    return None
