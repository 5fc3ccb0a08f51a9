"""`woq run`: validates everything that it can, then measures the variants, then decides their verdicts."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import xxhash

from woqtool.base.cache import Cache, build_id
from woqtool.base.errors import InputError, Lacking, MachineError, WoqError, explain
from woqtool.base.files import Watch
from woqtool.base.progress import notice, status
from woqtool.base.text import counted, some_of
from woqtool.evaluation import chat_health
from woqtool.evaluation.builtin import BUILTIN_TASKS, KL_TASKS
from woqtool.evaluation.scores import Scores, beside_results, by_name
from woqtool.evaluation.settings import EvalSettings
from woqtool.evaluation.tested import what_was_tested
from woqtool.gate.checks import FAILED, PASSED, UNDECIDED
from woqtool.gate.examples import changed_answers, moved_passages
from woqtool.gate.executors.interface import Executor, parallel_map
from woqtool.gate.executors.worker import LocalExecutor, Worker
from woqtool.gate.inputs import TaskSet
from woqtool.gate.judge import Judge
from woqtool.gate.lock import read_lock, require_replaceable
from woqtool.gate.lock_update import write_lock
from woqtool.gate.recipe import FILE_BYTES, Recipe, Variant, task_of
from woqtool.gate.report import RunReport, VariantReport
from woqtool.gate.reports.tables import describe_change
from woqtool.gate.results import Baseline, Results
from woqtool.gate.sampling import SampleSizes
from woqtool.gate.ship import require_free_names, require_shippable, ship
from woqtool.gate.summary import summarize
from woqtool.locations.locate import locate_source
from woqtool.pipeline.evaluate import requests_of
from woqtool.runtime.options import RuntimeOptions
from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target
from woqtool.targets.opening import open_target
from woqtool.targets.quantized import Quantized
from woqtool.targets.server import ServerTarget

SPOT_CHECK = EvalSettings(("fidelity",), limit=4)  # enough to detect ruin, whose KL is many times the usual


class Run:
    """One run of a recipe. The constructor validates the whole recipe, and nothing slow happens before `execute`."""

    def __init__(self, path: Path, update_lock: bool = False, allow_code: bool = False) -> None:
        self.recipe = recipe = Recipe(path, allow_code)
        self._update_lock = update_lock
        self._watch = Watch(recipe.calibration_files())
        self._given = [variant.given for variant in recipe.judged if variant.given]
        served = [variant.serves for variant in recipe.variants if variant.serves and not variant.serves.is_variant]
        self._given += [cast(Quantized, file.weights) for file in served]
        self._targets: list[Target] = list(self._given)  # The run stops if the files of any of these change.
        self._cache = Cache(self._require_unchanged)
        self._local = LocalExecutor(self._cache)
        self._executor: Executor = self._local
        self._tasks = TaskSet(recipe.eval, self._cache, self._watch)
        with recipe.document.errors_at(("eval", "tasks")):
            available = self._tasks.metric_names()
        recipe.require_metrics(available)
        for shipment in recipe.shipments:
            require_shippable(recipe, shipment)
        if update_lock:
            require_replaceable(recipe.lock_path)
        self._lock = read_lock(recipe.lock_path) if os.path.lexists(recipe.lock_path) and not update_lock else None
        if not recipe.rules and not self._lock and not update_lock:
            raise InputError(
                f"{path} has neither gates nor a lock, so it can't fail. Add gates, or run with --update-lock."
            )

    @contextmanager
    def on_cluster(self, address: str | None) -> Iterator[None]:
        """Sends the work to the Ray cluster at `address` while the block runs. With None, the work stays local."""
        if address is None:
            yield
            return
        from woqtool.gate.executors.ray import RayExecutor

        with closing(RayExecutor(address)) as self._executor, redirect_stdout(sys.stderr):  # Ray logs to stdout.
            yield

    def missing(self) -> list[str]:
        """Returns what this machine, or the cluster, lacks for the run. It downloads no weights."""
        probes: list[Callable[[], object]] = [self._probe_model]
        probes += [partial(self._baseline_target, None)] if self.recipe.baseline else []
        probes += [partial(self._tasks.digest, task) for task in self.recipe.eval.tasks]
        probes += [partial(self._require_runnable, variant) for variant in self.recipe.variants]
        probes += [partial(self._require_reachable, given) for given in self._given]
        problems = []
        for probe in probes:
            try:
                probe()
            except WoqError as error:
                problems.append(str(error))
        if self._lock and not problems:  # the source is compared only in a real run, which reads its weights
            self._lock.require_match(self.recipe.lock_path, self._lock.source, self._data_digests(), self._runnable())
        return list(dict.fromkeys(problems))

    def execute(self) -> RunReport:
        recipe = self.recipe
        data = self._data_digests()
        if model := self._float_model():
            self._targets.append(model)
        for shipment in recipe.shipments:
            require_free_names(recipe, shipment, model)
        fingerprint = self._source_fingerprint(model)
        self._require_lock_match(fingerprint, data)
        self._check_variants_early()
        sample_sizes = SampleSizes(self._sequential_tasks())
        results = Results(recipe, self._tasks, sample_sizes, model, self._cache, self._executor, self._local)
        try:
            judge = self._measure_until_decided(results)
            report = self._report(judge, model)
            self._require_unchanged()
            if self._update_lock:
                write_lock(judge, results, report, fingerprint, data)
            self._ship(results, report)
            report.summary = summarize(recipe, report)
            if report.outcome == UNDECIDED and not report.exit_code:
                notice("Warning: this run is undecided, which is no pass. Only the recipe lets it exit 0.")
            return report
        finally:
            results.release()
            self._cache.trim()

    def _require_lock_match(self, fingerprint: str | None, data: dict[str, str]) -> None:
        if self._lock:
            self._lock.require_match(self.recipe.lock_path, fingerprint, data, self._runnable())
            names = {*(variant.name for variant in self.recipe.variants), *data}
            if unused := [name for name in (*self._lock.variants, *self._lock.data) if name not in names]:
                notice(f"{self.recipe.lock_path} also holds {some_of(unused)}, which this recipe no longer checks.")

    def _check_variants_early(self) -> None:
        """Reports a variant that can't run, and raises for a server that can't do a task, before the slow work."""
        for variant in self.recipe.judged:
            if obstacle := self._obstacle(variant):
                notice(f"{variant.name} can't run: {obstacle}")
            elif variant.given and not variant.given.has_weights:
                with suppress(MachineError):
                    self._require_reachable(variant.given)
                    if variant.serves:
                        cast(ServerTarget, variant.given).require_log_probabilities()

    def _measure_until_decided(self, results: Results) -> Judge:
        reference = self._baseline_target(results.model)
        judge = self._measure_all(results, reference)
        while self._take_more(judge):
            judge = self._measure_all(results, reference)
        for variant in self.recipe.variants:
            self._add_details(results, variant, judge, reference)
        return judge

    def _report(self, judge: Judge, model: FloatTarget | None) -> RunReport:
        reports = list(judge.reports.values())
        used = {finding["id"] for report in reports for finding in report.accepted}
        if unused := [name for name in self.recipe.accepted if name not in used]:
            notice(f"The recipe accepts {some_of(unused)}, which the audit no longer finds.")
        return RunReport(
            self.recipe.path.name,
            next(iter(model.files.identity.values())) if model else None,
            build_id(),
            {"name": self.recipe.baseline_name, "results": {task: s.flat() for task, s in judge.baseline.items()}},
            {task: scores.passages for task, scores in next(iter(judge.scores.values()), {}).items()},
            reports,
            context=self.recipe.context,
        )

    def _ship(self, results: Results, report: RunReport) -> None:
        verdicts = {variant.name: variant.verdict for variant in report.variants}
        for shipment in self.recipe.shipments:
            needed = self.recipe.judged if shipment.is_ladder else shipment.variants
            if report.passed and all(verdicts[variant.name] == PASSED for variant in needed):
                ship(results, shipment, report)
            else:
                cause = "a variant was skipped" if report.passed else "the run did not pass"
                notice(f"{shipment.folder} was not written, since {cause}.")

    def _sequential_tasks(self) -> list[str]:
        """Returns the tasks that may stop once their checks are decided. A `max`, `min` or lock needs all the data."""
        recipe, owners = self.recipe, self._tasks.owners()
        if self._lock or self._update_lock:
            return []
        paired = {owners.get(rule.task) for rule in recipe.rules if rule.is_paired}
        bounded = {owners.get(rule.task) for rule in recipe.rules if not rule.is_paired}
        bounded |= {name for name, task in BUILTIN_TASKS.items() if not task.is_divisible}
        return [task for task in recipe.eval.tasks if task in paired - bounded and recipe.eval.limit_of(task) is None]

    def _measure_all(self, results: Results, reference: Baseline | None) -> Judge:
        recipe = self.recipe
        baseline = results.score(reference)[0] if reference else {}
        judge = Judge(recipe, self._lock, results.sample_sizes, self._tasks.owners(), self._update_lock, baseline)
        reports = parallel_map(partial(self._measure, results, judge), recipe.variants, self._executor.width)
        judge.reports = {report.name: report for report in reports}
        judge.judge()
        return judge

    def _take_more(self, judge: Judge) -> bool:
        """Enlarges the sample of each task that keeps a variant undecided. Returns whether any sample grew."""
        checks = [check for report in judge.reports.values() if report.verdict == UNDECIDED for check in report.checks]
        tasks = {judge.owners.get(task_of(check.metric)) for check in checks if check.verdict == UNDECIDED}
        sizes = judge.sample_sizes
        grown = [task for task in sorted(filter(None, tasks)) if sizes.take_more(task, judge.passages(task))]
        if grown:
            status(f"Undecided so far, so more passages of {some_of(grown)} are taken.")
        return bool(grown)

    def _require_unchanged(self) -> None:
        self._watch.require_unchanged()
        for target in self._targets:
            target.require_unchanged()

    def _data_digests(self) -> dict[str, str]:
        """Returns the digest that a lock records for each task: of its data, its limit and the context length."""
        digests = {
            task: f"{self._tasks.digest(task)} {self.recipe.context_of(task)}" for task in self.recipe.eval.tasks
        }
        return {task: xxhash.xxh3_64_hexdigest(digest.encode()) for task, digest in digests.items()}

    def _runnable(self) -> list[str]:
        return [variant.name for variant in self.recipe.judged if self._obstacle(variant) is None]

    def _require_runnable(self, variant: Variant) -> None:
        self._executor.group(variant.options, variant.weights)
        if variant.quantize:
            self._executor.group(self.recipe.quantize_options, variant.quantize, variant.quantize.solver_device)
        elif variant.given and variant.options.engine == "transformers":
            variant.given.require_engine(variant.options)

    def _require_reachable(self, given: Quantized | None) -> None:
        """Raises unless the Hub has a given file, or a given server can do the tasks."""
        if given:
            tasks = map(self._tasks.harness, self.recipe.eval.harness_tasks)
            given.require_reachable(requests_of(self.recipe.eval.builtin_tasks, tasks))

    def _obstacle(self, variant: Variant) -> Lacking | None:
        try:
            self._require_runnable(variant)
        except WoqError as error:  # Any other error is raised again, and recorded, when the variant runs.
            return error if isinstance(error, Lacking) else None
        return None

    def _first_given(self) -> Quantized:
        """Returns the first given checkpoint that names its float model, or else the first of all."""
        return min(self._given, key=lambda given: "imported" in given.origin)

    def _float_model(self) -> FloatTarget | None:
        """Returns the float model. A run can do without it if it has no built-in task, and compares its given files
        only with thresholds, each other, a `baseline` or a lock."""
        recipe = self.recipe
        if recipe.model is not None:
            return FloatTarget(recipe.locate_model())
        relative = recipe.baseline is None and any(rule.kind in ("max_drop", "max_ratio") for rule in recipe.rules)
        try:
            first = self._first_given()
            return FloatTarget(locate_source(Path(first.label), first.origin, None, recipe.adapter))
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
        for given in self._given:
            with suppress(MachineError):  # A failed download is reported later, as that variant's error.
                given.require_source(model.files.label, partial(model.fingerprint, self._cache))
        return model.fingerprint(self._cache)

    def _baseline_target(self, model: FloatTarget | None) -> Baseline | None:
        recipe = self.recipe
        for_float = RuntimeOptions(threads=recipe.options.threads, context=recipe.options.context)
        if recipe.baseline is None:
            return Baseline(model, for_float) if model else None
        target = open_target(recipe.baseline, None, recipe.locate_model, beside=recipe.checkpoint_names)
        self._targets.append(target)
        if isinstance(target, FloatTarget):
            return Baseline(target, for_float)
        options = target.engines.choose(target.engines.nearest(recipe.options), target.label)
        self._require_reachable(target)
        return Baseline(target, options)

    def _measure(self, results: Results, judge: Judge, variant: Variant) -> VariantReport:
        """Audits and scores a variant, and gives its scores to the judge. An error goes into its report."""
        status(f"Variant {self.recipe.variants.index(variant) + 1} of {len(self.recipe.variants)}: {variant.name}")
        command = self.recipe.command(variant.settings) if variant.quantize else None
        report = VariantReport(variant.name, variant.settings, command, reference=variant.is_reference)
        report.serves = variant.serves.name if variant.serves else None
        if (obstacle := self._obstacle(variant)) and self.recipe.allow_skip:
            report.status, report.reason = "skipped", str(obstacle)
            return report
        try:
            self._require_runnable(variant)
            self._require_reachable(variant.given)
            with results.serving(variant) as running:
                if running is not variant:
                    self._require_reachable(running.given)
                self._examine_file(results, running, report)
                found, _, report.nodes = results.score(running, partial(self._record_scores, report))
            if results.model is not None and report.has_weights and self._could_miss_ruin(variant, found):
                spot_check = results.for_tasks(TaskSet(SPOT_CHECK, self._cache, self._watch))
                judge.spot_checks[variant.name] = spot_check.score(variant)[0]
            judge.scores[variant.name] = found
        except Exception as error:  # The other variants still run.
            report.record_error(error)
        self._cache.trim()
        return report

    def _record_scores(self, report: VariantReport, scores: Scores, runtime: dict[str, Any]) -> None:
        report.results = {task: task_scores.flat() for task, task_scores in scores.items()}
        report.runtime, report.tested = runtime, what_was_tested(scores, self.recipe.eval.data)
        vars(report).update(beside_results(scores))

    def _examine_file(self, results: Results, variant: Variant, report: VariantReport) -> None:
        report.has_weights = variant.given is None or variant.given.has_weights
        facts = results.facts(variant.serves.weights if variant.serves else variant.weights)
        report.file_bytes, report.bits_per_weight = facts["file_bytes"], facts["bits_per_weight"]
        report.checkpoint, report.unrecorded_layers = facts["digest"], facts["unrecorded"]
        if variant.serves:
            self._examine_deployment(results, variant, report)
        elif results.model is not None:
            audit = results.examine(variant, Worker.audit)
            self._record_findings(report, audit["findings"])
            report.audited, report.audit_gap = report.has_weights and not audit["gap"], audit["gap"]
            report.notices = audit["notices"]
            report.layer_errors = results.examine(variant, Worker.profile)
        if self._lock and self._lock.exact and not variant.is_reference:
            report.changed = self._lock.changes(variant.name, results.digests(variant))
            if change := describe_change(report):
                status(change)

    def _examine_deployment(self, results: Results, variant: Variant, report: VariantReport) -> None:
        """Compares a server with its file, and that file with the float model unless a variant of its own does."""
        assert variant.serves is not None
        audits = [results.audit_serving(variant)]
        report.deployment, report.runtime = audits[0]["deployment"], audits[0]["runtime"]
        owner = next(
            (x for x in self.recipe.variants if variant.serves.is_variant and x.name == variant.serves.name), None
        )
        if owner is None or self._obstacle(owner):
            decoded = RuntimeOptions(engine="torch", threads=variant.options.threads)
            file = (
                replace(owner, options=decoded) if owner else Baseline(cast(Quantized, variant.serves.weights), decoded)
            )
            audits.append(results.examine(file, Worker.audit))
        self._record_findings(report, [finding for audit in audits for finding in audit["findings"]])
        if unfinished := (report.deployment or {}).get("unfinished"):
            raise MachineError(unfinished)
        report.audit_gap = " ".join(audit["gap"] for audit in audits if audit["gap"]) or None
        report.audited, report.notices = not report.audit_gap, audits[-1]["notices"]

    def _could_miss_ruin(self, variant: Variant, scores: Scores) -> bool:
        """Whether no KL is measured, and no gate (other than a `min` of 0) compares the variant with a number or the
        float model. Accuracy alone can't show ruin: with two choices, a model that guesses keeps most of its score."""
        recipe, metrics = self.recipe, by_name(scores)
        return not {*recipe.eval.tasks} & {*KL_TASKS} and not any(
            not rule.is_paired or (rule.peer is None and recipe.baseline is None)
            for rule in recipe.rules
            if rule.variant == variant.name
            and rule.task != chat_health.TASK
            and rule.limits_loss(metrics)
            and (rule.kind != "min" or rule.amount > 0)
        )

    def _record_findings(self, report: VariantReport, findings: list[dict[str, Any]]) -> None:
        report.accepted = [finding for finding in findings if finding["id"] in self.recipe.accepted]
        report.findings = [finding for finding in findings if finding not in report.accepted]
        stages = Counter(finding["stage"] for finding in report.findings)
        faults = " and ".join(f"{counted(count, 'fault')} at the {stage} stage" for stage, count in stages.items())
        report.diagnosis = f"The audit found {faults}." if faults else None

    def _add_details(self, results: Results, variant: Variant, judge: Judge, reference: Baseline | None) -> None:
        """Adds examples, and a diagnosis if a score failed. A diagnosis uses real activations, and may add findings."""
        report, scores = judge.reports[variant.name], judge.scores.get(variant.name)
        if scores is None or reference is None:
            return
        try:
            baseline = judge.baseline_of(variant.name)
            report.moved = moved_passages(scores, baseline)
            score_failed = any(check.verdict == FAILED and check.metric != FILE_BYTES for check in report.checks)
            if report.audited and report.has_weights and score_failed:
                diagnosis = results.examine(variant, Worker.diagnose)
                places = {(finding["layer"], finding["stage"]) for finding in diagnosis["findings"]}
                others = [finding for finding in report.findings if (finding["layer"], finding["stage"]) not in places]
                self._record_findings(report, diagnosis["findings"] + others)
                report.ranking = diagnosis["ranking"]
                report.diagnosis = report.diagnosis or _no_fault_message(report)
            sides = (partial(results.answers, side) for side in (variant, reference))
            report.answers = changed_answers(scores, baseline, *sides)
        except Exception as error:
            report.diagnosis = f"{report.diagnosis or ''} Some details are missing: {explain(error)}".lstrip()


def _no_fault_message(report: VariantReport) -> str:
    """Returns the diagnosis of a file with no fault. It blames the settings, unless a lock or a note gives a cause."""
    failed = [check for check in report.checks if check.verdict == FAILED]
    blames_settings = any(check.rule == "ruin" or (check.rule != "lock" and not check.note) for check in failed)
    cause = ": the loss comes from these settings" if blames_settings else ""
    return f"The diagnosis found no fault in the weights, the kernels or the files{cause}."
