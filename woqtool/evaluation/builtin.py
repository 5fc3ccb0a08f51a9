"""woq's own tasks, which compare a model with its float model. A new task needs a module and a row here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from woqtool.base.text import falls_short
from woqtool.data.files import find_data
from woqtool.engines.interface import Engine
from woqtool.evaluation import chat_fidelity, chat_health, fidelity, long_fidelity
from woqtool.evaluation.batching import Shard
from woqtool.evaluation.divergence import METRICS, Reference, describe_kl, summarize
from woqtool.evaluation.scores import TaskScores

if TYPE_CHECKING:
    from woqtool.evaluation.settings import EvalSettings


@dataclass(frozen=True)
class BuiltinTask:
    read: Callable[[Path | None, int | None], Any]  # takes the user's file, if any, and the limit; returns plain values
    # Scores one shard of the data, within a context length if one is given.
    measure: Callable[[Any, Engine, Reference, "EvalSettings", int | None, Shard], Any]
    default_data: str  # what reports call the data that ships with woq
    metrics: tuple[str, ...] = METRICS
    # Whether its passages can be scored apart, in shards or in a growing sample. If not, `measure` gives the scores.
    is_divisible: bool = True
    generates: bool = False  # whether the float model writes long answers, for which it should stay in memory

    @property
    def summarize(self) -> Callable[[Sequence[Any]], TaskScores]:
        return summarize if self.is_divisible else itemgetter(0)


BUILTIN_TASKS = {
    "fidelity": BuiltinTask(fidelity.read, fidelity.measure, "the built-in text"),
    chat_fidelity.TASK: BuiltinTask(chat_fidelity.read, chat_fidelity.measure, "the built-in prompts"),
    long_fidelity.TASK: BuiltinTask(
        long_fidelity.read, long_fidelity.measure, "the built-in logbook", (*METRICS, "recall"), is_divisible=False
    ),
    chat_health.TASK: BuiltinTask(
        chat_health.read, chat_health.measure, "the built-in prompts", chat_health.METRICS, False, generates=True
    ),
}
KL_TASKS = tuple(name for name, task in BUILTIN_TASKS.items() if "kl" in task.metrics)


class Scored(Protocol):
    """What an evaluation and a variant's report have in common."""

    @property
    def results(self) -> Mapping[str, Mapping[str, float | None]]: ...
    @property
    def runtime(self) -> Mapping[str, Any]: ...
    @property
    def kl_by_depth(self) -> list[dict[str, Any]] | None: ...
    @property
    def float_rates(self) -> Mapping[str, float | None] | None: ...
    @property
    def unmeasured(self) -> Mapping[str, str]: ...


def read_data(task: str, settings: "EvalSettings") -> Any:
    return BUILTIN_TASKS[task].read(find_data(task, settings.data), settings.limit_of(task))


def are_paired(task: str, a: TaskScores, b: TaskScores) -> bool:
    """Whether two models' scores rest on the same passages. For long_fidelity those follow from the context, and
    from whether a server writes its own."""
    if task != long_fidelity.TASK:
        return True
    contexts = [scores.beside["kl_by_depth"][-1]["to"] for scores in (a, b)]
    is_alike = not falls_short(min(contexts), max(contexts))
    return is_alike and a.runtime.get("on_policy") == b.runtime.get("on_policy")


def describe_scores(scored: Scored) -> list[str]:
    """Returns sentences that say what the built-in tasks' scores mean. They quote no evaluation text."""
    notes = [describe_kl(task, scores, scored.runtime) for task, scores in scored.results.items() if task in KL_TASKS]
    if scored.kl_by_depth:
        notes.append(long_fidelity.describe_depths(scored.kl_by_depth))
    if scored.float_rates:
        notes.append(chat_health.describe_rates(scored.results[chat_health.TASK], scored.float_rates))
    return notes + [f"{metric} has no value, since {why}." for metric, why in scored.unmeasured.items()]
