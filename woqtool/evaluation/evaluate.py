"""`woq eval`, from its arguments to its result."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from woqtool.engine.interface import added_prefix
from woqtool.errors import InputError
from woqtool.evaluation.builtin import compare, read_data
from woqtool.evaluation.divergence import Reference, summarize
from woqtool.evaluation.sample_log import require_log_path, write_log
from woqtool.evaluation.scores import TaskScores
from woqtool.evaluation.settings import EvalSettings
from woqtool.evaluation.targets import Target, open_target
from woqtool.progress import notice
from woqtool.runtime.options import RuntimeOptions


@dataclass(frozen=True)
class Evaluation:
    model: str
    results: dict[str, dict[str, float | None]]  # by task, then by metric and `<metric>_stderr`
    passages: dict[str, int]  # by task
    runtime: dict[str, Any]
    adds_bos: bool
    baseline: "Evaluation | None" = None
    intervals: dict[str, dict[str, list[float]]] | None = None  # paired, at 95%, for each difference that has one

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


def evaluate_model(
    model: str | Path,
    settings: EvalSettings,
    options: RuntimeOptions,
    *,
    baseline: str | Path | None = None,
    source: str | Path | None = None,
    adapter: str | Path | None = None,
    log: Path | None = None,
) -> Evaluation:
    if log:
        require_log_path(log)
    options.resolve()
    target = open_target(model, adapter)
    other = None if baseline is None else open_target(baseline)
    if target.checkpoint is None and options.device != "cpu":
        raise InputError(f"{model} is a float model, which torch runs on the CPU. Leave out --device, or quantize it.")
    if target.checkpoint is None and (
        options.compute not in ("auto", "fp32") or options.isa not in (None, "auto") or options.engine == "native"
    ):
        notice(f"{model} is a float model, which torch runs in fp32: --compute, --isa and --engine don't apply to it.")
    builtin = {name: read_data(name, settings) for name in settings.builtin_tasks}
    tasks = []
    if settings.harness_tasks:
        from woqtool.evaluation.harness import prepare_tasks

        tasks = prepare_tasks(settings)
    float_model = target.source(source, adapter) if builtin or source is not None or adapter is not None else None
    reference = Reference(float_model.load(options, batches_only=True)) if builtin and float_model else None

    def score(which: Target, label: str | Path) -> tuple[Evaluation, dict[str, TaskScores]]:
        engine = which.load(options)
        adds_bos = bool(added_prefix(engine.tokenizer))
        scores: dict[str, TaskScores] = {}
        for task in tasks:
            scores |= task.score(engine, options.context)
        for name, data in builtin.items():
            assert reference is not None
            scores[name] = summarize([compare(name, data, engine, reference, settings, options.context)])
        results = {name: task.flat() for name, task in scores.items()}
        passages = {name: task.passages for name, task in scores.items()}
        return Evaluation(str(label), results, passages, engine.runtime, adds_bos), scores

    result, scores = score(target, model)
    baseline_scores: dict[str, TaskScores] = {}
    if other is not None:
        baseline_result, baseline_scores = score(other, str(baseline))
        result = replace(result, baseline=baseline_result, intervals=_intervals(scores, baseline_scores))
    if log:
        write_log(log, scores, baseline_scores)
    return result


def _intervals(scores: dict[str, TaskScores], baseline: dict[str, TaskScores]) -> dict[str, dict[str, list[float]]]:
    from woqtool.evaluation import paired  # which imports SciPy

    intervals: dict[str, dict[str, list[float]]] = {task: {} for task in scores}
    for task, task_scores in scores.items():
        for name, metric in task_scores.metrics.items():
            other = baseline[task].metrics.get(name)
            if other and (interval := paired.compare(metric, other).interval):
                intervals[task][name] = list(interval)
    return intervals
