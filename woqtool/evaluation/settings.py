"""The options of `woq eval` that decide what is scored."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.option import FLAG, Values, check_options, one_of, option, whole
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.tokenization.chat import FIXED_DATE

COUNT = whole()
EVERY_TASK = "*"


def _read_limits(value: Any) -> Any:
    """Parses `[TASK=]N` arguments into one limit, or into a limit for each task."""
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list):
        return value
    parts = [str(argument).rpartition("=") for argument in value]
    limits = {task.strip() or EVERY_TASK: COUNT.read(count) for task, _, count in parts}
    return limits[EVERY_TASK] if limits.keys() == {EVERY_TASK} else limits or None


def _read_switch(value: Any) -> Any:
    """Parses `on` or `off`, which YAML reads as booleans."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return value.strip().lower() if isinstance(value, str) else value


LIMITS = Values(
    f"{COUNT.description}, or one for each task",
    lambda value: all(map(COUNT.holds, value.values())) if isinstance(value, Mapping) else COUNT.holds(value),
    "[TASK=]N",
    {"anyOf": [COUNT.json_schema, {"type": "object", "additionalProperties": COUNT.json_schema}]},
    list[str],
    parse=_read_limits,
)
ON_OFF = replace(one_of(("on", "off")), parse=_read_switch)


@dataclass(frozen=True)
class EvalSettings:
    tasks: tuple[str, ...]
    data: Mapping[str, Path] = field(default_factory=dict)  # by task
    limit: int | Mapping[str, int] | None = option(None, LIMITS, "Score the first N passages of a task, or of each.")
    batch_size: int | None = option(None, whole(), "Sequences at once. By default, set by their length.")
    chat: bool = option(False, FLAG, "Put prompts in the model's chat template.")
    thinking: str | None = option(
        None, ON_OFF, "For a chat template with that switch. Off by default where a task generates."
    )
    num_fewshot: int | None = option(None, whole(least=0), "Examples before each question.")
    include_path: Path | None = None
    allow_code: bool = False
    spread: bool = False  # whether `limit` takes a random sample of the data instead of its start

    def __post_init__(self) -> None:
        if not self.tasks:
            raise InputError("Name a task with --task: lambada_openai, fidelity, or any other of lm-eval's.")
        check_options(self)
        if isinstance(self.limit, Mapping) and (others := self.limit.keys() - {*self.tasks, EVERY_TASK}):
            raise InputError(f"--limit names {min(others)}, which is not among the tasks: {', '.join(self.tasks)}.")
        if self.thinking and not self.chat and not {*self.tasks} & {"chat_fidelity", "chat_health"}:
            raise InputError("--thinking is a switch of the chat template. Add --chat, or leave it out.")
        if self.include_path is not None and not self.include_path.is_dir():
            raise InputError(f"--include-path {self.include_path} is not a folder. Give the folder of your task files.")
        for task, path in self.data.items():
            if not path.is_file():
                raise InputError(f"The data file for {task}, {path}, does not exist. Check --data.")
        if not self.harness_tasks:
            if self.chat or self.num_fewshot:
                raise InputError(f"--chat and --num-fewshot don't apply to {self.tasks[0]}. Leave them out.")
            if others := self.data.keys() - set(self.tasks):
                raise unused_data(min(others))

    def limit_of(self, task: str) -> int | None:
        return self.limit.get(task, self.limit.get(EVERY_TASK)) if isinstance(self.limit, Mapping) else self.limit

    def places(self, task: str, count: int) -> list[int]:
        """Returns which of `count` passages are scored. A sample is seeded, and contains every smaller sample."""
        places = list(range(count))
        if self.spread:
            random.Random(0).shuffle(places)
        return sorted(places[: self.limit_of(task)])

    def template_variables(self, generates: bool = False) -> dict[str, Any]:
        """Returns the chat template's variables. Thinking defaults to off if a task `generates`: it has few tokens."""
        thinking = self.thinking or ("off" if generates else None)
        return FIXED_DATE | ({"enable_thinking": thinking == "on"} if thinking else {})

    @property
    def builtin_tasks(self) -> list[str]:
        return [name for name in self.tasks if name in BUILTIN_TASKS]

    @property
    def harness_tasks(self) -> list[str]:
        return [name for name in self.tasks if name not in BUILTIN_TASKS]


def unused_data(task: str) -> InputError:
    return InputError(
        f"--data gives a file for {task}, which is not among the tasks. Add --task {task}, or fix the name."
    )


def assign_data(values: list[str], tasks: tuple[str, ...], base: Path = Path()) -> dict[str, Path]:
    """Parses `[TASK=]FILE` arguments into a file for each task."""
    files: dict[str, Path] = {}
    for value in values:
        task, equals, name = value.partition("=")
        if not equals or (task not in tasks and (base / value).exists()):
            if len(tasks) != 1:
                raise InputError(f"--data {value} could be for any of the tasks. Say which: --data TASK={value}")
            task, name = tasks[0], value
        if task in files:
            raise InputError(f"--data gives two files for {task}. Keep one.")
        files[task] = base / Path(name).expanduser()
    return files
