"""`woq run`: everything that can be checked first, then the work, then the verdicts."""

import math
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from woqtool.cache import Cache, build_id
from woqtool.checkpoint.reader import Checkpoint
from woqtool.errors import InputError, Lacking, MachineError, WoqError, explain
from woqtool.evaluation.divergence import reference_scores
from woqtool.evaluation.paired import compare
from woqtool.evaluation.scores import Metric
from woqtool.evaluation.targets import CheckpointTarget, FloatTarget, Target, open_target
from woqtool.files import Watch
from woqtool.gate.checks import Check, decide, undecided
from woqtool.gate.executors.interface import Executor, side_by_side
from woqtool.gate.executors.local import LocalExecutor
from woqtool.gate.inputs import TaskSet
from woqtool.gate.lock import Lock, LockedScore, lock_entries, read_lock
from woqtool.gate.recipe import Recipe, Rule, Variant
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.results import Results, Scores
from woqtool.models.locate import locate, locate_source
from woqtool.models.model_files import ModelFiles
from woqtool.option import flag_of
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.progress import notice, status
from woqtool.text import counted, some_of


class Run:
    """Making one validates the recipe whole. Nothing slow happens before `execute`."""

    def __init__(self, path: Path, update_lock: bool = False, allow_code: bool = False) -> None:
        self.recipe = recipe = Recipe(path, allow_code)
        self._update_lock = update_lock
        self._watch = Watch(recipe.calibration_files())
        self._targets: list[Target] = [variant.given for variant in recipe.variants if variant.given]
        self._cache = Cache(self._require_unchanged)
        self._executor: Executor = LocalExecutor(self._cache)
        self._tasks = TaskSet(recipe.eval, self._cache, self._watch)
        try:
            available = self._tasks.metric_names()
        except InputError as error:
            raise recipe.document.error(("eval", "tasks"), str(error)) from None
        recipe.require_metrics(available)
        self._lock = read_lock(recipe.lock_path) if recipe.lock_path.exists() and not update_lock else None
        if not recipe.rules and not self._lock and not update_lock:
            raise InputError(
                f"{path} has neither gates nor a lock, so it can't fail. Add gates, or run with --update-lock."
            )
        self._scores: dict[str, Scores] = {}

    @contextmanager
    def on_cluster(self, address: str | None) -> Iterator[None]:
        """Without an address the work stays here."""
        if address is not None:
            from woqtool.gate.executors.ray import RayExecutor

            self._executor = RayExecutor(address)
        with closing(self._executor), redirect_stdout(sys.stderr) if address else nullcontext():  # Ray prints its news
            yield

    def missing(self) -> list[str]:
        """What this machine, or the cluster, lacks for the run. It downloads no weights."""
        probes: list[Callable[[], object]] = [self._probe_model]
        probes += [partial(open_target, self.recipe.baseline)] if self.recipe.baseline else []
        probes += [partial(self._tasks.digest, task) for task in self.recipe.eval.tasks]
        probes += [partial(self._require_runnable, variant) for variant in self.recipe.variants]
        problems = []
        for probe in probes:
            try:
                probe()
            except WoqError as error:
                problems.append(str(error))
        if self._lock and not problems:  # the source is compared only in a real run, which reads its weights
            self._lock.require_match(self.recipe.lock_path, self._lock.source, self._data(), self._runnable())
        return list(dict.fromkeys(problems))

    def execute(self) -> RunReport:
        recipe = self.recipe
        data = self._data()
        model = self._float_model()
        fingerprint = self._source_fingerprint(model)
        if self._lock:
            self._lock.require_match(recipe.lock_path, fingerprint, data, self._runnable())
            names = {*(variant.name for variant in recipe.variants), *data}
            if unused := [name for name in (*self._lock.variants, *self._lock.data) if name not in names]:
                notice(f"{recipe.lock_path} also holds {some_of(unused)}, which this recipe no longer checks.")
        for variant in recipe.variants:
            if obstacle := self._obstacle(variant):
                notice(f"{variant.name} can't run: {obstacle}")
        results = Results(recipe, self._tasks, model, self._cache, self._executor)

        def measure(numbered: tuple[int, Variant]) -> VariantReport:
            status(f"Variant {numbered[0]} of {len(recipe.variants)}: {numbered[1].name}")
            report = self._measure(results, numbered[1], model is not None)
            self._cache.trim()
            return report

        try:
            baseline = self._score_baseline(results, model)
            measured = side_by_side(measure, enumerate(recipe.variants, 1), self._executor.width)
            reports = {report.name: report for report in measured}
            some = next(iter(self._scores.values()), {})
            baseline |= {
                t: reference_scores(some[t]) for t in recipe.eval.builtin_tasks if t in some and t not in baseline
            }
            for variant in recipe.variants:
                if variant.name in self._scores:
                    self._judge(results, variant, reports, baseline)
            report = RunReport(
                recipe.path.name,
                next(iter(model.files.identity.values())) if model else None,
                build_id(),
                {"name": self._baseline_name, "results": {task: scores.flat() for task, scores in baseline.items()}},
                {task: scores.passages for task, scores in some.items()},
                list(reports.values()),
            )
            self._require_unchanged()
            if self._update_lock:
                self._write_lock(results, report, fingerprint, data)
            return report
        finally:
            self._cache.trim()

    def _require_unchanged(self) -> None:
        self._watch.require_unchanged()
        for target in self._targets:
            target.require_unchanged()

    def _watched(self, files: ModelFiles) -> FloatTarget:
        self._targets.append(model := FloatTarget(files))
        return model

    @property
    def _baseline_name(self) -> str:
        return Path(self.recipe.baseline).name if self.recipe.baseline else "the float model"

    def _data(self) -> dict[str, str]:
        """Loads each task's data, or finds that it hasn't changed."""
        digests = {task: f"{self._tasks.digest(task)} {self.recipe.context}" for task in self.recipe.eval.tasks}
        return {task: xxhash.xxh3_64_hexdigest(digest.encode()) for task, digest in digests.items()}

    def _runnable(self) -> list[str]:
        return [variant.name for variant in self.recipe.variants if self._obstacle(variant) is None]

    def _require_runnable(self, variant: Variant) -> None:
        self._executor.group(variant.options, variant.weights)
        if variant.quantize:
            self._executor.group(self.recipe.quantize_options, variant.quantize, variant.quantize.solver_device)

    def _obstacle(self, variant: Variant) -> Lacking | None:
        with suppress(WoqError):  # any other error is the variant's own, and is met again when it runs
            try:
                self._require_runnable(variant)
            except Lacking as error:
                return error
        return None

    def _checkpoints(self) -> list[Checkpoint]:
        return [variant.given.checkpoint for variant in self.recipe.variants if variant.given]

    def _float_model(self) -> FloatTarget | None:
        """Checkpoints that are only held to fixed thresholds, to each other or to a lock need none."""
        recipe = self.recipe
        if recipe.model is not None:
            return self._watched(locate(recipe.model, recipe.revision, recipe.adapter))
        relative = recipe.baseline is None and any(rule.kind in ("max_drop", "max_ratio") for rule in recipe.rules)
        try:
            return self._watched(locate_source(self._checkpoints()[0], None, recipe.adapter))
        except WoqError as error:
            if relative or recipe.eval.builtin_tasks:
                raise
            notice(f"There will be no comparison with the float model, and no diagnosis: {error}")
            return None

    def _probe_model(self) -> None:
        if model := self._float_model():
            model.files.all_files()

    def _source_fingerprint(self, model: FloatTarget | None) -> str | None:
        if model is None:
            return str(self._checkpoints()[0].source.get("fingerprint"))
        for checkpoint in self._checkpoints():
            checkpoint.require_source(model.fingerprint(self._cache), model.files.label)
        return model.fingerprint(self._cache)

    def _score_baseline(self, results: Results, model: FloatTarget | None) -> Scores:
        name = self.recipe.baseline
        if name is None:
            return results.score_float(model) if model else {}
        self._targets.append(target := open_target(name))
        if isinstance(target, FloatTarget):
            return results.score_float(target)
        assert isinstance(target, CheckpointTarget)
        return results.score(Variant(name, None, target, self.recipe.options, {}))[0]

    def _measure(self, results: Results, variant: Variant, has_source: bool) -> VariantReport:
        report = VariantReport(variant.name, variant.settings, self._command(variant))
        if (obstacle := self._obstacle(variant)) and self.recipe.allow_skip:
            report.status, report.reason = "skipped", str(obstacle)
            return report
        try:
            self._require_runnable(variant)
            facts = results.facts(variant)
            report.file_bytes, report.bits_per_weight = facts["file_bytes"], facts["bits_per_weight"]
            report.checkpoint = facts["digest"]
            scores, report.runtime, report.nodes = results.score(variant)
            report.results = {task: task_scores.flat() for task, task_scores in scores.items()}
            report.layer_errors = results.error_profile(variant) if has_source else {}
            self._scores[variant.name] = scores
        except Exception as error:  # the other variants go on
            _record_error(report, error)
        return report

    def _judge(self, results: Results, variant: Variant, reports: dict[str, VariantReport], baseline: Scores) -> None:
        report, scores = reports[variant.name], self._scores[variant.name]
        metrics, others = _by_name(scores), _by_name(baseline)
        report.comparisons = {name: compare(metric, others[name]) for name, metric in metrics.items() if name in others}
        rules = [rule for rule in self.recipe.rules if rule.variant == variant.name]
        for rule in rules:
            if rule.peer is None or rule.peer in self._scores:
                report.checks.append(self._decide(rule, metrics, others))
            elif not any(other.key == rule.key and other.peer in self._scores for other in rules):
                _record_error(report, MachineError(f"It can't be compared with {rule.peer}, which did not run."))
                report.exit_code = reports[rule.peer].exit_code or report.exit_code
        if self._lock:
            report.checks += self._lock.checks(variant.name, metrics, scores)
            if unlocked := self._lock.unlocked(variant.name, metrics):
                _record_error(report, InputError(f"The lock lacks {some_of(unlocked)}. Run again with --update-lock."))
        checked = {check.metric for check in report.checks}
        for name, metric in metrics.items():
            if name not in checked and not math.isfinite(metric.value):
                report.checks.append(Check(name, "finite", metric.value, None, False, "a number"))
        if not all(check.passed for check in report.checks):
            report.status, report.exit_code = "failed", 1
            self._diagnose(results, variant, report)

    def _decide(self, rule: Rule, metrics: dict[str, Metric], baseline: dict[str, Metric]) -> Check:
        if rule.metric not in metrics:
            return undecided(rule, f"The task reported no such metric. It has {some_of(list(metrics), 8)}.")
        others = baseline if rule.peer is None else _by_name(self._scores[rule.peer])
        passages = self._scores[rule.variant][rule.metric.rpartition(".")[0]].passages
        return decide(rule, metrics[rule.metric], others.get(rule.metric), rule.peer or self._baseline_name, passages)

    def _diagnose(self, results: Results, variant: Variant, report: VariantReport) -> None:
        try:
            diagnosis = results.diagnose(variant)
        except Exception as error:
            report.diagnosis = f"The diagnosis could not run: {explain(error)}"
            return
        report.findings, report.ranking = diagnosis["findings"], diagnosis["ranking"]
        stages = Counter(finding["stage"] for finding in report.findings)
        faults = " and ".join(f"at the {stage} stage in {counted(count, 'layer')}" for stage, count in stages.items())
        report.diagnosis = (
            f"The diagnosis found faults {faults}."
            if stages
            else ("The diagnosis found no fault in the weights or the kernels: the loss comes from these settings.")
        )

    def _write_lock(self, results: Results, report: RunReport, fingerprint: str | None, data: dict[str, str]) -> None:
        path = self.recipe.lock_path
        entries: dict[str, dict[str, LockedScore]] = {}
        for variant, result in zip(self.recipe.variants, report.variants, strict=True):
            if variant.name in self._scores and not any(other.exit_code for other in report.variants):
                entries[variant.name] = self._entries(results, variant, result)
        if any(other.exit_code for other in report.variants) or not entries:
            notice(f"{path} was not written, since the run did not pass.")
            return
        # A range allows for any ISA, so it serves a variant that was skipped for its ISA alone.
        twins = {_without_isa(v): entries[v.name] for v in self.recipe.variants if v.name in entries}
        borrowed = {v.name: twins[_without_isa(v)] for v in self.recipe.variants if _without_isa(v) in twins}
        variants = self._kept_entries(fingerprint, data) | borrowed | entries
        Lock(version=1, source=fingerprint, data=data, variants=variants).write(path)
        report.lock_written = True

    def _entries(self, results: Results, variant: Variant, report: VariantReport) -> dict[str, LockedScore]:
        """A fault must not be locked in: it would be taken for noise, and widen its own range."""
        self._diagnose(results, variant, report)
        if report.findings:
            report.status, report.exit_code = "failed", 1
            report.checks.append(
                Check("diagnosis", "lock", len(report.findings), 0, False, "no findings, to be locked")
            )
            return {}
        if report.ranking:  # it ran and found nothing, which needs no mention
            report.diagnosis, report.ranking = None, []
        try:
            exact = results.score(replace(variant, options=replace(variant.options, compute="fp32")))[0]
            entries = lock_entries(_by_name(self._scores[variant.name]), _by_name(exact))
        except Exception as error:
            _record_error(report, error)
            return {}
        if loose := [name for name, entry in entries.items() if entry.high - entry.low > abs(entry.value)]:
            notice(f"The lock holds {some_of(loose)} of {variant.name} only loosely. More passages would tighten it.")
        return entries

    def _kept_entries(self, fingerprint: str | None, data: dict[str, str]) -> dict[str, dict[str, LockedScore]]:
        """A variant that this machine skips keeps what another machine locked."""
        try:
            old = read_lock(self.recipe.lock_path)
            old.require_match(self.recipe.lock_path, fingerprint, data, [])
        except InputError:
            return {}
        return {
            variant.name: old.variants[variant.name] for variant in self.recipe.variants if variant.name in old.variants
        }

    def _command(self, variant: Variant) -> str | None:
        if variant.quantize is None:
            return None
        defaults = QuantizeSettings.of({"for": variant.quantize.for_}).options() | {"for": None}
        words = ["woq", "quantize", str(self.recipe.model_as_written)]
        chosen: dict[str, Any] = {option: variant.settings[option] for option in defaults}
        for option, value in (
            chosen | {"revision": self.recipe.revision, "adapter": self.recipe.adapter_as_written}
        ).items():
            if value not in (defaults.get(option), None) and option not in variant.quantize.unused():
                for item in value if isinstance(value, list) else [value]:
                    words += [flag_of(option), str(item)]
        return shlex.join(words)


def _without_isa(variant: Variant) -> object:
    return variant.weights, replace(variant.options, isa=None)


def _record_error(report: VariantReport, error: Exception) -> None:
    explained = explain(error)
    report.status, report.reason, report.exit_code = "error", str(explained), explained.exit_code


def _by_name(scores: Scores) -> dict[str, Metric]:
    return {
        f"{task}.{name}": metric for task, task_scores in scores.items() for name, metric in task_scores.metrics.items()
    }
