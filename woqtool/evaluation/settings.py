"""The options of `woq eval` that decide what is scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from woqtool.errors import InputError, require_count

FIDELITY = "fidelity"


@dataclass(frozen=True)
class EvalSettings:
    tasks: tuple[str, ...]
    data: Mapping[str, Path] = field(default_factory=dict)  # by task
    limit: int | None = None
    batch_size: int | None = None
    chat: bool = False
    num_fewshot: int | None = None
    include_path: Path | None = None
    allow_code: bool = False

    def __post_init__(self) -> None:
        if not self.tasks:
            raise InputError("Name a task with --task: lambada_openai, fidelity, or any other of lm-eval's.")
        require_count("--limit", self.limit)
        require_count("--batch-size", self.batch_size)
        require_count("--num-fewshot", self.num_fewshot, least=0)
        if self.include_path is not None and not self.include_path.is_dir():
            raise InputError(f"--include-path {self.include_path} is not a folder. Give the folder of your task files.")
        for task, path in self.data.items():
            if not path.is_file():
                raise InputError(f"The data file for {task}, {path}, does not exist. Check --data.")
        if self.tasks == (FIDELITY,):
            if self.chat or self.num_fewshot:
                raise InputError(
                    "--chat and --num-fewshot don't apply to fidelity, which reads plain text. Leave them out."
                )
            if others := self.data.keys() - {FIDELITY}:
                raise unused_data(min(others))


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
