"""woq's own tasks. A new task needs a row here, and a module with `read` and `passages` like fidelity's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.data.files import find_data
from woqtool.engines.interface import Engine
from woqtool.evaluation import chat_fidelity, fidelity
from woqtool.evaluation.divergence import Divergences, Passage, Reference, measure
from woqtool.tokenization.interface import Tokenizer

if TYPE_CHECKING:
    from woqtool.evaluation.settings import EvalSettings


@dataclass(frozen=True)
class BuiltinTask:
    read: Callable[[Path | None, int | None], Any]  # takes the user's file, if any, and the limit; returns plain values
    passages: Callable[[Any, Reference, Tokenizer, "EvalSettings", int | None], list[Passage]]
    default_data: str  # what reports call the data that ships with woq


BUILTIN_TASKS = {
    "fidelity": BuiltinTask(fidelity.read, fidelity.passages, "the built-in text"),
    "chat_fidelity": BuiltinTask(chat_fidelity.read, chat_fidelity.passages, "the built-in prompts"),
}


def read_data(task: str, settings: "EvalSettings") -> Any:
    return BUILTIN_TASKS[task].read(find_data(task, settings.data), settings.limit_of(task))


def compare(
    task: str,
    data: Any,
    engine: Engine,
    reference: Reference,
    settings: "EvalSettings",
    context: int | None,
    shard: tuple[int, int] = (0, 1),
) -> Divergences:
    """Measures the engine's divergence from the reference. A `shard` of (i, n) takes part i of n of the passages."""
    passages = BUILTIN_TASKS[task].passages(data, reference, engine.tokenizer, settings, context)
    start, stop = (len(passages) * index // shard[1] for index in (shard[0], shard[0] + 1))
    return measure(task, passages[start:stop], engine, reference, settings.batch_size)
