"""`woq run`: everything that can be checked first, then the work, then the verdicts."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from woqtool.base.cache import Cache, build_id
from woqtool.base.errors import InputError, Lacking, MachineError, WoqError, explain
from woqtool.base.files import Watch
from woqtool.base.progress import notice, status
from woqtool.base.text import counted, some_of
from woqtool.evaluation.divergence import reference_scores
from woqtool.evaluation.scores import Scores, by_name
from woqtool.evaluation.settings import EvalSettings
from woqtool.evaluation.tested import what_was_tested
from woqtool.gate.checks import FAILED, PASSED, UNDECIDED
from woqtool.gate.examples import changed_answers, moved_passages
from woqtool.gate.executors.interface import Executor, side_by_side
from woqtool.gate.executors.local import LocalExecutor
from woqtool.gate.inputs import TaskSet
from woqtool.gate.judge import Judge
from woqtool.gate.lock import read_lock, require_replaceable
from woqtool.gate.lock_update import write_lock
from woqtool.gate.recipe import FILE_BYTES, Recipe, Variant
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.reports.tables import describe_change
from woqtool.gate.results import Results
from woqtool.gate.sampling import Looks
from woqtool.gate.ship import require_room, require_shippable, ship
from woqtool.gate.summary import summarize
from woqtool.locations.locate import locate_source
from woqtool.locations.model_files import ModelFiles
from woqtool.pipeline.evaluate import requests_of
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target
from woqtool.targets.opening import open_target
from woqtool.targets.quantized import Quantized

SPOT_CHECK = EvalSettings(("fidelity",), limit=4)  # enough to tell ruin, whose KL is many times a sound file's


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
        for variant in (variant for variant in recipe.variants if variant.ship):
            require_shippable(recipe, variant)
        if update_lock:
            require_replaceable(recipe.lock_path)
        self._lock = read_lock(recipe.lock_path) if os.path.lexists(recipe.lock_path) and not update_lock else None
        if not recipe.rules and not self._lock and not update_lock:
            raise InputError(
                f"{path} has neither gates nor a lock, so it can't fail. Add gates, or run with --update-lock."
            )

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
        probes += [partial(self._baseline_target, None)] if self.recipe.baseline else []
        probes += [partial(self._tasks.digest, task) for task in self.recipe.eval.tasks]
        probes += [partial(self._require_runnable, variant) for variant in self.recipe.variants]
        probes += [partial(self._require_reachable, variant) for variant in self.recipe.variants]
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
        for variant in (variant for variant in recipe.variants if variant.ship):
            require_room(recipe, variant, model)
        fingerprint = self._source_fingerprint(model)
        if self._lock:
            self._lock.require_match(recipe.lock_path, fingerprint, data, self._runnable())
            names = {*(variant.name for variant in recipe.variants), *data}
            if unused := [name for name in (*self._lock.variants, *self._lock.data) if name not in names]:
                notice(f"{recipe.lock_path} also holds {some_of(unused)}, which this recipe no longer checks.")
        for variant in recipe.variants:
            if obstacle := self._obstacle(variant):
                notice(f"{variant.name} can't run: {obstacle}")
            elif variant.given and not variant.given.has_weights:  # a server that can't do a task is told now
                with suppress(MachineError):
                    self._require_reachable(variant)
        results = Results(recipe, self._tasks, model, self._cache, self._executor)
        results.looks = Looks(self._open_ended_tasks())
        try:
            reference = self._baseline_target(model)
            judge = self._measure_all(results, reference, model is not None)
            while self._take_more(judge):
                judge = self._measure_all(results, reference, model is not None)
            for variant in recipe.variants:
                self._explain(results, variant, judge, reference)
            reports = list(judge.reports.values())
            used = {finding["id"] for report in reports for finding in report.accepted}
            if unused := [name for name in recipe.accepted if name not in used]:
                notice(f"The recipe accepts {some_of(unused)}, which the audit no longer finds.")
            report = RunReport(
                recipe.path.name,
                next(iter(model.files.identity.values())) if model else None,
                build_id(),
                {"name": recipe.baseline_name, "results": {task: s.flat() for task, s in judge.baseline.items()}},
                {task: scores.passages for task, scores in next(iter(judge.scores.values()), {}).items()},
                reports,
                context=recipe.context,
            )
            self._require_unchanged()
            if self._update_lock:
                write_lock(recipe, results, report, judge.scores, fingerprint, data)
            for variant, result in zip(recipe.variants, reports, strict=True):
                if variant.ship and report.passed and result.verdict == PASSED:
                    with results.open(variant) as target:
                        ship(recipe, variant, target, model, report, result)
                elif variant.ship:
                    notice(f"{variant.ship} was not written, since the run did not pass.")
            report.summary = summarize(recipe, report)
            if report.outcome == UNDECIDED and not report.exit_code:
                notice("Warning: this run is undecided, which is no pass. Only the recipe lets it exit 0.")
            return report
        finally:
            self._cache.trim()

    def _open_ended_tasks(self) -> list[str]:
        """Those that may stop once their checks are decided. A fixed bound or a lock is for all the data."""
        recipe, owners = self.recipe, self._tasks.owners()
        if self._lock or self._update_lock:
            return []
        paired = {owners.get(rule.task) for rule in recipe.rules if rule.is_paired}
        bounded = {owners.get(rule.task) for rule in recipe.rules if not rule.is_paired}
        return [task for task in recipe.eval.tasks if task in paired - bounded and recipe.eval.limit_of(task) is None]

    def _measure_all(self, results: Results, reference: Variant | FloatTarget | None, has_source: bool) -> Judge:
        recipe = self.recipe
        scores: dict[str, Scores] = {}
        spot_checks: dict[str, Scores] = {}

        def measure(numbered: tuple[int, Variant]) -> VariantReport:
            status(f"Variant {numbered[0]} of {len(recipe.variants)}: {numbered[1].name}")
            report = self._measure(results, numbered[1], has_source, scores, spot_checks)
            self._cache.trim()
            return report

        if isinstance(reference, Variant):
            baseline = results.score(reference)[0]
        else:
            baseline = results.score_float(reference) if reference else {}
        reports = side_by_side(measure, enumerate(recipe.variants, 1), self._executor.width)
        some = next(iter(scores.values()), {})
        for task in (task for task in recipe.eval.builtin_tasks if task in some):
            baseline.setdefault(task, reference_scores(some[task]))
        by_variant = {report.name: report for report in reports}
        owners, looks = self._tasks.owners(), results.looks
        judge = Judge(recipe, self._lock, looks, by_variant, scores, baseline, owners, spot_checks, self._update_lock)
        judge.judge()
        return judge

    def _take_more(self, judge: Judge) -> bool:
        """Raises the limit of each task that has an undecided check, in a variant that has not failed anyway."""
        checks = [check for report in judge.reports.values() if report.verdict == UNDECIDED for check in report.checks]
        tasks = {judge.owners.get(check.metric.rpartition(".")[0]) for check in checks if check.verdict == UNDECIDED}
        grown = [task for task in sorted(filter(None, tasks)) if judge.looks.take_more(task, judge.passages(task))]
        if grown:
            status(f"Undecided so far, so more passages of {some_of(grown)} are taken.")
        return bool(grown)

    def _require_unchanged(self) -> None:
        self._watch.require_unchanged()
        for target in self._targets:
            target.require_unchanged()

    def _watched(self, files: ModelFiles) -> FloatTarget:
        self._targets.append(model := FloatTarget(files))
        return model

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
        elif variant.given and variant.options.engine == "transformers":
            variant.given.require_engine(variant.options)

    def _require_reachable(self, variant: Variant) -> None:
        """That the Hub has its file, or that its server can do the tasks."""
        if variant.given:
            tasks = map(self._tasks.harness, self.recipe.eval.harness_tasks)
            variant.given.require_reachable(requests_of(self.recipe.eval.builtin_tasks, tasks))

    def _obstacle(self, variant: Variant) -> Lacking | None:
        with suppress(WoqError):  # any other error is the variant's own, and is met again when it runs
            try:
                self._require_runnable(variant)
            except Lacking as error:
                return error
        return None

    def _given(self) -> list[Quantized]:
        return [variant.given for variant in self.recipe.variants if variant.given]

    def _first_given(self) -> Quantized:
        """Of those that name their float model, if any does."""
        return min(self._given(), key=lambda given: "imported" in given.origin)

    def _float_model(self) -> FloatTarget | None:
        """Checkpoints that are only held to fixed thresholds, to each other or to a lock need none."""
        recipe = self.recipe
        if recipe.model is not None:
            return self._watched(recipe.locate_model())
        relative = recipe.baseline is None and any(rule.kind in ("max_drop", "max_ratio") for rule in recipe.rules)
        try:
            first = self._first_given()
            return self._watched(locate_source(Path(first.label), first.origin, None, recipe.adapter))
        except WoqError as error:
            if relative or recipe.eval.builtin_tasks:
                raise
            notice(f"There will be no comparison with the float model, and no audit: {error}")
            return None

    def _probe_model(self) -> None:
        if model := self._float_model():
            model.files.all_files()

    def _source_fingerprint(self, model: FloatTarget | None) -> str | None:
        if model is None:
            return str(self._first_given().origin.get("fingerprint"))
        for given in self._given():
            with suppress(MachineError):  # one that can't be fetched is that variant's error
                given.require_source(model.files.label, partial(model.fingerprint, self._cache))
        return model.fingerprint(self._cache)

    def _baseline_target(self, model: FloatTarget | None) -> Variant | FloatTarget | None:
        name = self.recipe.baseline
        if name is None:
            return model
        target = open_target(name, None, self.recipe.locate_model, beside=self.recipe.checkpoint_names)
        self._targets.append(target)
        if isinstance(target, FloatTarget):
            return target
        assert isinstance(target, Quantized)
        options = target.engines.choose(target.engines.nearest(self.recipe.options), target.label)
        self._require_reachable(baseline := Variant(name, None, target, options, {}))
        return baseline

    def _measure(
        self,
        results: Results,
        variant: Variant,
        has_source: bool,
        scores: dict[str, Scores],
        spot_checks: dict[str, Scores],
    ) -> VariantReport:
        command = self.recipe.command(variant.settings) if variant.quantize else None
        report = VariantReport(variant.name, variant.settings, command)
        if (obstacle := self._obstacle(variant)) and self.recipe.allow_skip:
            report.status, report.reason = "skipped", str(obstacle)
            return report
        try:
            self._require_runnable(variant)
            self._require_reachable(variant)
            report.has_weights = variant.given is None or variant.given.has_weights
            facts = results.facts(variant)
            report.file_bytes, report.bits_per_weight = facts["file_bytes"], facts["bits_per_weight"]
            report.checkpoint, report.unrecorded_layers = facts["digest"], facts["unrecorded"]
            if has_source:
                audit = results.audit(variant)
                self._record_findings(report, audit["findings"])
                report.audited, report.audit_gap = report.has_weights and not audit["gap"], audit["gap"]
                report.notices = audit["notices"]
                report.layer_errors = results.error_profile(variant)
            if self._lock and self._lock.exact:
                report.changed = self._lock.changes(variant.name, results.digests(variant))
                if change := describe_change(report):
                    status(change)
            found, report.runtime, report.nodes = results.score(variant)
            report.results = {task: task_scores.flat() for task, task_scores in found.items()}
            report.tested = what_was_tested(found, self.recipe.eval.data)
            if has_source and report.has_weights and self._could_miss_ruin(variant, found):
                spot_checks[variant.name] = results.on(TaskSet(SPOT_CHECK, self._cache, self._watch)).score(variant)[0]
            scores[variant.name] = found
        except Exception as error:  # the other variants go on
            report.record_error(error)
        return report

    def _could_miss_ruin(self, variant: Variant, scores: Scores) -> bool:
        """Whether no KL is measured, and no gate holds it to a number or to the float model. An accuracy alone can't
        show ruin: on a task of two choices, a model that guesses keeps most of its score. Nor does a `min` of 0
        tell anything."""
        recipe, metrics = self.recipe, by_name(scores)
        return not recipe.eval.builtin_tasks and not any(
            not rule.is_paired or (rule.peer is None and recipe.baseline is None)
            for rule in recipe.rules
            if rule.variant == variant.name and rule.limits_loss(metrics) and (rule.kind != "min" or rule.amount > 0)
        )

    def _record_findings(self, report: VariantReport, findings: list[dict[str, Any]]) -> None:
        report.accepted = [finding for finding in findings if finding["id"] in self.recipe.accepted]
        report.findings = [finding for finding in findings if finding not in report.accepted]
        stages = Counter(finding["stage"] for finding in report.findings)
        faults = " and ".join(f"{counted(count, 'fault')} at the {stage} stage" for stage, count in stages.items())
        report.diagnosis = f"The audit found {faults}." if faults else None

    def _explain(
        self, results: Results, variant: Variant, judge: Judge, reference: Variant | FloatTarget | None
    ) -> None:
        """Adds what helps a reader. A diagnosis repeats the audit on real activations, so it may find more."""
        report, scores = judge.reports[variant.name], judge.scores.get(variant.name)
        if scores is None or reference is None:
            return
        try:
            report.moved = moved_passages(scores, judge.baseline)
            if report.audited and any(
                check.verdict == FAILED and check.metric != FILE_BYTES for check in report.checks
            ):
                diagnosis = results.diagnose(variant)
                self._record_findings(report, diagnosis["findings"] + _others(report.findings, diagnosis["findings"]))
                report.ranking = diagnosis["ranking"]
                report.diagnosis = report.diagnosis or _without_fault(report)
            sides = (partial(results.answers, side) for side in (variant, reference))
            report.answers = changed_answers(scores, judge.baseline, *sides)
        except Exception as error:
            report.diagnosis = f"{report.diagnosis or ''} Some details are missing: {explain(error)}".lstrip()


def _others(findings: list[dict[str, Any]], known: list[dict[str, Any]]) -> list[dict[str, Any]]:
    places = {(finding["layer"], finding["stage"]) for finding in known}
    return [finding for finding in findings if (finding["layer"], finding["stage"]) not in places]


def _without_fault(report: VariantReport) -> str:
    """A check whose note tells its cause needs no other."""
    failed = [check for check in report.checks if check.verdict == FAILED]
    if any(check.rule == "ruin" or (check.rule != "lock" and not check.note) for check in failed):
        return (
            "The diagnosis found no fault in the weights, the kernels or the files: the loss comes from these settings."
        )
    return "The diagnosis found no fault in the weights, the kernels or the files."
