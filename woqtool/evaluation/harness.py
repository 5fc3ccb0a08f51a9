"""Runs lm-eval's tasks. Their data is loaded first, so that missing data shows before any model is loaded."""

import contextlib
import io
import itertools
import json
import logging
import math
import os
import random
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub as hub
import numpy as np
import xxhash
from huggingface_hub import constants as hub_constants
from lm_eval import evaluator
from tqdm import tqdm

from woqtool.base.errors import InputError, MachineError, WoqError, first_line
from woqtool.base.option import as_tuple
from woqtool.base.overrides import overridden
from woqtool.base.progress import notice
from woqtool.base.text import some_of
from woqtool.data.files import find_data, read_passages, read_records
from woqtool.engines.interface import Engine
from woqtool.evaluation.harness_model import HarnessModel, Prompter, request_key
from woqtool.evaluation.scores import RECORD_CHARACTERS, Metric, Record, Samples, TaskScores
from woqtool.evaluation.settings import EvalSettings, unused_data
from woqtool.evaluation.task_data import task_fields
from woqtool.evaluation.task_index import Tasks
from woqtool.locations.hub import dataset_info

BOOTSTRAP_ROUNDS = 1000  # for standard errors that have no formula; lm-eval's 100,000 take half a minute
SEED = 1234  # lm-eval's own default


class HarnessTask:
    """A task, group or tag of lm-eval, with its data loaded."""

    def __init__(self, name: str, tasks: Tasks, settings: EvalSettings) -> None:
        self.name = name
        self._settings = settings
        self.limit = settings.limit_of(name)
        leaves = list(tasks.leaves(name))
        if not settings.allow_code and any(tasks.config(leaf).get("unsafe_code") for leaf in leaves):
            raise InputError(f"{name} runs code that the model writes. Pass --allow-code if this machine may do that.")
        files = {leaf: path for leaf in leaves if (path := find_data(leaf, settings.data))}
        for leaf, path in files.items():
            tasks.override(leaf, _data_override(leaf, path, tasks.whole_config(leaf)))
        self._from_files = bool(files)
        remote = [leaf for leaf in leaves if leaf not in files]
        unreachable = _why_unreachable(dataset) if remote and (dataset := tasks.hub_dataset(remote[0])) else None
        try:
            with _offline() if unreachable else contextlib.nullcontext(), _quiet():
                self._loaded = tasks.load(name)
        except WoqError:
            raise
        except ImportError as error:
            raise MachineError(
                f"{name} needs a package that isn't installed ({first_line(error)}). Install it."
            ) from error
        except Exception as error:
            if remote and (unreachable or isinstance(error, OSError)):
                raise MachineError(
                    f"The data of {remote[0]} can't be fetched from the Hub ({unreachable or first_line(error)}). "
                    f"Pass a file with --data {remote[0]}=FILE, or set WOQ_DATA_DIR to a folder that has it."
                ) from error
            raise self._misfit(error) from error
        if unreachable:
            notice(f"The Hub can't be reached, so the cached data of {name} is used.")
        self.kinds = sorted({task.OUTPUT_TYPE for task in self._loaded["tasks"].values()})  # request types
        self.repeats = any((task.get_config("repeats") or 1) > 1 for task in self._loaded["tasks"].values())
        self.template_variables = settings.template_variables("generate_until" in self.kinds)
        for task in self._loaded["tasks"].values():
            fixed = task.get_config("num_fewshot")
            if settings.num_fewshot and fixed == 0:
                raise InputError(f"{task.task_name} is defined as zero-shot. Leave out --num-fewshot.")
            task.set_config("num_fewshot", (fixed or 0) if settings.num_fewshot is None else settings.num_fewshot)

    def digest(self) -> str:
        """Returns a digest of the records that are scored or shown as few-shot examples, whatever their origin."""
        total = xxhash.xxh3_64()
        for name, task in sorted(self._loaded["tasks"].items()):
            shots = task.get_config("num_fewshot")
            records = [*itertools.islice(task.eval_docs, self.limit), *(task.fewshot_docs() if shots else ())]
            total.update(json.dumps([name, shots, records], sort_keys=True, default=str).encode())
        return total.hexdigest()

    def score(
        self, engine: Engine, context: int | None, generation_config: dict[str, Any] | None = None
    ) -> dict[str, TaskScores]:
        settings = self._settings
        if settings.chat and not engine.tokenizer.chat_template:
            raise InputError(f"{engine.label} has no chat template. Leave out --chat.")
        return self.score_with(HarnessModel(engine, self.name, context, settings, generation_config), settings)

    def score_with(self, model: Prompter, settings: EvalSettings) -> dict[str, TaskScores]:
        """Scores the task with `model`. `settings` may choose other passages than the task was loaded with."""
        places = {name: settings.places(self.name, len(task.eval_docs)) for name, task in self._loaded["tasks"].items()}
        model.template_variables = self.template_variables
        random.seed(0)
        np.random.seed(SEED)
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(seed=SEED)
        try:
            with _quiet(), _labels_checked(self.name) if self._from_files else contextlib.nullcontext():
                output = evaluator.evaluate(
                    model,
                    self._loaded,
                    limit=None if settings.spread else settings.limit_of(self.name),
                    samples=places if settings.spread else None,
                    bootstrap_iters=BOOTSTRAP_ROUNDS,
                    apply_chat_template=settings.chat,
                    fewshot_as_multiturn=settings.chat,
                    confirm_run_unsafe_code=settings.allow_code,
                )
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
            ours = any(frame.f_globals.get("__name__", "").startswith("woqtool.") for frame in frames)
            if ours or isinstance(error, OSError | MemoryError):
                raise
            raise self._misfit(error) from error
        return {name: _task_scores(name, output, model.token_counts) for name in output["results"]}

    def _misfit(self, error: Exception) -> InputError:
        return InputError(
            f"lm-eval can't run {self.name} on its data: {type(error).__name__}: {first_line(error)}. "
            "Check that the data has the task's fields, and more records than --num-fewshot."
        )


def prepare_tasks(settings: EvalSettings) -> list[HarnessTask]:
    tasks = find_tasks(settings)
    return [HarnessTask(name, tasks, settings) for name in settings.harness_tasks]


def find_tasks(settings: EvalSettings) -> Tasks:
    names = settings.harness_tasks
    tasks = Tasks(names, settings.include_path)
    leaves = {leaf for name in names for leaf in tasks.leaves(name)}
    for name in settings.data.keys() - leaves - set(settings.builtin_tasks):
        if name in names:
            example = next(tasks.leaves(name))
            raise InputError(f"{name} is a group of tasks. Give each its own file, as in --data {example}=FILE")
        raise unused_data(name)
    return tasks


def _data_override(task: str, path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config changes that make a task score this file. Few-shot examples come from its other records."""
    if task.startswith("lambada"):  # a passage's last word is its answer, so stray spaces would change it
        records: list[Any] = [{"text": text.rstrip()} for text in read_passages(path, task) if text.strip()]
        if not records:
            raise InputError(f"{path} holds no text. Give a file with at least one passage.")
    else:
        records = read_records(path, task)
    try:
        split = datasets.Dataset.from_dict(task_fields(records, config))
    except Exception as error:
        raise InputError(f"A field of {path} changes its type between records: {first_line(error)}.") from error
    fewshot = config.get("fewshot_config") or {}
    names = ("test", *filter(None, [fewshot.get("split")]))
    return {
        "custom_dataset": lambda **_: datasets.DatasetDict(dict.fromkeys(names, split)),
        "dataset_kwargs": None,
        "training_split": None,
        "validation_split": None,
        "test_split": names[-1],
        "fewshot_split": None if fewshot.get("samples") else names[-1],
    }


def _why_unreachable(path: str) -> str | None:
    """Returns why the Hub doesn't answer for this data set, or None if it answers."""
    try:
        dataset_info(path)
    except Exception as error:
        return "HF_HUB_OFFLINE is set" if hub.is_offline_mode() else f"{path}: {first_line(error)}"
    return None


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    with overridden(hub_constants, "HF_HUB_OFFLINE", True), overridden(datasets.config, "HF_HUB_OFFLINE", True):
        yield


@contextlib.contextmanager
def _labels_checked(task: str) -> Iterator[None]:
    """Makes a label that is none of the choices an error. lm-eval only warns, and counts the answer as wrong."""
    logger = logging.getLogger("lm_eval.api.task")

    def warn(message: object, *_: object) -> None:
        if str(message).startswith("Label index was not in"):
            raise InputError(
                f"A label in the data of {task} is none of its choices. Labels are numbers from 0, as on the Hub."
            )

    with overridden(logger, "warning", warn):
        yield


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps lm-eval from printing to standard output, drawing progress bars, and forking to bootstrap."""
    start = tqdm.__init__

    def start_disabled(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs | {"disable": True})

    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # Only lm-eval reads this variable.
    with contextlib.redirect_stdout(io.StringIO()), overridden(tqdm, "__init__", start_disabled):
        yield


def _task_scores(
    name: str, output: dict[str, Any], token_counts: Mapping[tuple[str, ...], tuple[int, int]]
) -> TaskScores:
    reported, leaves = output["results"][name], _leaves(name, output)
    logged = [sample for leaf in leaves for sample in output["samples"][leaf]]
    metrics = {}
    for key, value in reported.items():
        metric, comma, answer_filter = key.partition(",")
        if not comma or metric.endswith("_stderr") or not isinstance(value, int | float | np.number):
            continue
        per_passage = [sample[metric] for sample in logged if sample["filter"] == answer_filter and metric in sample]
        samples = _as_samples(per_passage, float(value))
        stderr = reported.get(f"{metric}_stderr,{answer_filter}")
        if not isinstance(stderr, float):
            stderr = samples.stderr if samples else None
        higher_is_better = output["higher_is_better"].get(name, {}).get(metric) is not False
        metrics[metric if answer_filter == "none" else key] = Metric(float(value), stderr, higher_is_better, samples)
    records = list(map(_record, _passages(name, output)))  # Only a group's tasks have records, not the group.
    requests = [request for leaf in leaves for sample in _passages(leaf, output) for request in sample["arguments"]]
    counts = [token_counts[request_key(request)] for request in requests]
    tokens, longest = sum(count for count, _ in counts), max((length for _, length in counts), default=0)
    defaults = {leaf: _dataset_name(output["configs"][leaf]) for leaf in leaves}
    return TaskScores(reported.get("sample_len", 0), metrics, records, tokens, longest, defaults)


def _passages(task: str, output: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns one logged sample for each passage. lm-eval logs a passage once for each of the task's filters."""
    logged = output["samples"].get(task, [])
    return [sample for sample in logged if sample["filter"] == logged[0]["filter"]]


def _dataset_name(config: dict[str, Any]) -> str:
    """Returns the name of the data in a task's config: a data set on the Hub, or local files without their folders."""
    files = (config.get("dataset_kwargs") or {}).get("data_files")
    files = files.get(config.get("test_split") or config.get("validation_split")) if isinstance(files, dict) else files
    if files:
        return some_of([Path(file).name for file in as_tuple(files)])
    path = config.get("dataset_path")
    if not path:
        return "the task's own data"
    return Path(path).name if Path(path).exists() else ":".join(filter(None, [path, config.get("dataset_name")]))


def _record(sample: dict[str, Any]) -> Record:
    requests, responses = sample["arguments"], sample["filtered_resps"]
    record: Record = {"passage": sample["doc_id"], "prompt": str(requests[0][0])[-RECORD_CHARACTERS:]}
    target = sample["target"]
    if len(requests) > 1 and all(isinstance(response, tuple | list) for response in responses):  # multiple choice
        choices = [str(request[1]) for request in requests]
        record["answer"] = choices[int(np.argmax([response[0] for response in responses]))]
        target = choices[target] if isinstance(target, int) and target < len(choices) else target
    elif isinstance(responses[0], str):
        record["answer"] = responses[0]
    return record if len(requests[0]) == 1 else record | {"target": str(target)[:RECORD_CHARACTERS]}


def _leaves(name: str, output: dict[str, Any]) -> list[str]:
    if name in output["samples"]:
        return [name]
    return [leaf for child in output["group_subtasks"].get(name, ()) for leaf in _leaves(child, output)]


def _as_samples(per_passage: list[Any], reported: float) -> Samples | None:
    """Returns Samples that aggregate to the `reported` value, or None, since a task may aggregate in any way."""
    try:
        values = np.array(per_passage, np.float64)
    except (ValueError, TypeError):
        return None
    if values.ndim == 1 and len(values):
        ones = np.ones_like(values)
        forms = [Samples(values, ones), Samples(-values, ones, exponential=True)]
    elif values.shape[1:] == (2,):
        totals, weights = -values[:, 0], values[:, 1]
        forms = [Samples(totals, weights, exponential=True), Samples(totals / math.log(2), weights)]
    else:
        return None
    matches = (form for form in forms if form.weights.sum() and math.isclose(form.value, reported, rel_tol=1e-9))
    return next(matches, None)
