"""`woq eval`, from its arguments to its result."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from woqtool.base.errors import MachineError
from woqtool.engines.remote.client import is_url
from woqtool.evaluation.batching import WHOLE
from woqtool.evaluation.builtin import BUILTIN_TASKS, are_paired, read_data
from woqtool.evaluation.divergence import Reference
from woqtool.evaluation.sample_log import require_log_path, write_log
from woqtool.evaluation.scores import TaskScores, beside_results, runtime_of
from woqtool.evaluation.settings import EvalSettings
from woqtool.evaluation.tested import Tested, what_was_tested
from woqtool.locations.locate import locate
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target
from woqtool.targets.opening import open_target
from woqtool.tokenization.interface import added_prefix

if TYPE_CHECKING:
    from woqtool.evaluation.harness import HarnessTask


@dataclass(frozen=True)
class Evaluation:
    model: str
    results: dict[str, dict[str, float | None]]  # by task, then by metric and `<metric>_stderr`
    passages: dict[str, int]  # by task
    runtime: dict[str, Any]
    adds_bos: bool
    baseline: "Evaluation | None" = None
    intervals: dict[str, dict[str, list[float]]] | None = None  # each difference's paired 95% confidence interval
    tested: Tested = field(default_factory=dict)
    kl_by_depth: list[dict[str, Any]] | None = None  # from long_fidelity
    float_rates: dict[str, float | None] | None = None  # the float model's own scores on chat_health
    unmeasured: dict[str, str] = field(default_factory=dict)  # by TASK.METRIC, why a result is None

    @property
    def difference(self) -> dict[str, dict[str, float]] | None:
        """This model's scores minus the baseline's."""
        if self.baseline is None:
            return None
        return {
            task: {
                name: value - other
                for name, value in metrics.items()
                if not name.endswith("_stderr")
                and value is not None
                and (other := self.baseline.results[task].get(name)) is not None
            }
            for task, metrics in self.results.items()
        }


class Unfinished(MachineError):
    """A server or the machine has failed after the evaluation began. `finished` has the tasks that were scored."""

    def __init__(self, message: str, finished: Evaluation) -> None:
        super().__init__(message)
        self.finished = finished


def evaluate_model(
    model: str | Path,
    settings: EvalSettings,
    options: RuntimeOptions,
    *,
    baseline: str | Path | None = None,
    source: str | Path | None = None,
    adapter: str | Path | None = None,
    served_name: str | None = None,
    log: Path | None = None,
) -> Evaluation:
    if log:
        require_log_path(log)
    options.resolve()
    given_source = None if source is None else cache(partial(locate, source, adapter=adapter))
    for_baseline = is_url(baseline) and not is_url(model)
    target = open_target(model, adapter, given_source, None if for_baseline else served_name)
    find_source = given_source or (lambda: target.source().files)
    baseline_name = served_name if for_baseline else None
    other = None if baseline is None else open_target(baseline, None, find_source, baseline_name, beside=[model])
    sides: dict[Target, RuntimeOptions] = {target: options}
    sides |= {other: other.engines.nearest(options)} if other else {}
    for side, chosen in sides.items():
        side.require_engine(chosen)
    builtin = {name: read_data(name, settings) for name in settings.builtin_tasks}
    tasks = []
    if settings.harness_tasks:
        from woqtool.evaluation.harness import prepare_tasks

        tasks = prepare_tasks(settings)
    for side in sides:
        side.require_reachable(requests_of(builtin, tasks))
    float_model = target.source(source, adapter) if builtin or source is not None or adapter is not None else None
    batches_only = not any(BUILTIN_TASKS[name].generates for name in builtin)
    reference = Reference(float_model.load(options, batches_only)) if builtin and float_model else None
    float_side = float_model or next((side for side in sides if isinstance(side, FloatTarget)), None)

    def score(which: Target, label: str | Path) -> tuple[Evaluation, dict[str, TaskScores]]:
        engine = which.load(sides[which])
        adds_bos = bool(added_prefix(engine.tokenizer))
        scores: dict[str, TaskScores] = {}

        def so_far() -> Evaluation:
            results = {name: task.flat() for name, task in scores.items()}
            passages = {name: task.passages for name, task in scores.items()}
            runtime, tested = runtime_of(engine.runtime, scores), what_was_tested(scores, settings.data)
            return Evaluation(str(label), results, passages, runtime, adds_bos, tested=tested, **beside_results(scores))

        try:
            for task in tasks:
                scores |= task.score(engine, options.context, which.generation_config(float_side))
            for name, data in builtin.items():
                assert reference is not None
                whole = BUILTIN_TASKS[name].measure(data, engine, reference, settings, options.context, WHOLE)
                scores[name] = BUILTIN_TASKS[name].summarize([whole])
        except MachineError as error:
            raise Unfinished(str(error), so_far()) from error
        return so_far(), scores

    result, scores = score(target, model)
    baseline_scores: dict[str, TaskScores] = {}
    if other is not None:
        try:
            baseline_result, baseline_scores = score(other, str(baseline))
        except Unfinished as error:
            raise Unfinished(str(error), result) from error
        result = replace(result, baseline=baseline_result, intervals=_intervals(scores, baseline_scores))
    if log:
        write_log(log, scores, baseline_scores)
    return result


def requests_of(builtin: Iterable[str], tasks: Iterable["HarnessTask"]) -> Iterator[tuple[str, str]]:
    """Yields (task, kind of request) for each kind of request that a task makes."""
    yield from ((name, "logits") for name in builtin)
    yield from ((task.name, kind) for task in tasks for kind in task.kinds)


def _intervals(scores: dict[str, TaskScores], baseline: dict[str, TaskScores]) -> dict[str, dict[str, list[float]]]:
    from woqtool.evaluation import paired  # It imports SciPy, which is slow.

    intervals: dict[str, dict[str, list[float]]] = {task: {} for task in scores}
    for task, task_scores in scores.items():
        for name, metric in task_scores.metrics.items():
            other = baseline[task].metrics.get(name)
            if (
                other
                and are_paired(task, task_scores, baseline[task])
                and (interval := paired.compare(metric, other).interval)
            ):
                intervals[task][name] = list(interval)
    return intervals
