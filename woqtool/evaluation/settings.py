"""The options of `woq eval` that decide what is scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from woqtool.errors import InputError
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.option import FLAG, check_options, option, whole


@dataclass(frozen=True)
class EvalSettings:
    tasks: tuple[str, ...]
    data: Mapping[str, Path] = field(default_factory=dict)  # by task
    limit: int | None = option(None, whole(), "Score the first N passages of each task.")
    batch_size: int | None = option(None, whole(), "Sequences at once. By default, set by their length.")
    chat: bool = option(False, FLAG, "Put prompts in the model's chat template.")
    num_fewshot: int | None = option(None, whole(least=0), "Examples before each question.")
    include_path: Path | None = None
    allow_code: bool = False

    def __post_init__(self) -> None:
        if not self.tasks:
            raise InputError("Name a task with --task: lambada_openai, fidelity, or any other of lm-eval's.")
        check_options(self)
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

    @property
    def builtin_tasks(self) -> list[str]:
        return [name for name in self.tasks if name in BUILTIN_TASKS]

    @property
    def harness_tasks(self) -> list[str]:
        """Those of lm-eval."""
        return [name for name in self.tasks if name not in BUILTIN_TASKS]


def unused_data(task: str) -> InputError:
    return InputError(
        f"--data gives a file for {task}, which is not among the tasks. Add --task {task}, or fix the name."
    )


def assign_data(values: list[str], tasks: tuple[str, ...], base: Path = Path()) -> dict[str, Path]:
    """From `[TASK=]FILE` arguments."""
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
