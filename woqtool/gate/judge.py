"""Turns the variants' scores and findings into verdicts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from woqtool.base.errors import InputError, MachineError
from woqtool.base.text import some_of
from woqtool.engines.remote.client import is_url
from woqtool.evaluation import chat_health
from woqtool.evaluation.builtin import KL_TASKS, are_paired
from woqtool.evaluation.paired import compare
from woqtool.evaluation.scores import Metric, Scores, by_name
from woqtool.gate.checks import FAILED, PASSED, UNDECIDED, Check, decide, unmeasurable
from woqtool.gate.lock import Lock
from woqtool.gate.recipe import FILE_BYTES, Recipe, Rule
from woqtool.gate.report import REFERENCE, VariantReport
from woqtool.gate.ruin import Allowance, Ruin, find_ruin
from woqtool.gate.sampling import SampleSizes


@dataclass
class Judge:
    recipe: Recipe
    lock: Lock | None
    sample_sizes: SampleSizes
    owners: Mapping[str, str]  # maps a scored task, which may be a member of a group, to the recipe's task
    writes_lock: bool
    measured_baseline: Scores  # The float model has no scores here for the built-in tasks, which compare with it.
    reports: dict[str, VariantReport] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)  # by variant, for the variants that ran
    spot_checks: dict[str, Scores] = field(default_factory=dict)  # `fidelity`, where the recipe's tasks could miss ruin

    def judge(self) -> None:
        """Gives each report its checks, its status and its exit code."""
        for name, scores in self.scores.items():
            self._compare(report := self.reports[name], scores)
            if not report.reference:
                self._check_ruin(report)
                self._check_scores(report, scores)
        shipped = {variant.name for shipment in self.recipe.shipments for variant in shipment.variants}
        for variant in self.recipe.judged:
            if variant.name in self.scores and not (report := self.reports[variant.name]).held:
                report.unheld = self._why_a_gate_is_needed(report, variant.name in shipped)
        for report in self.reports.values():
            self._conclude(report)

    @property
    def baseline(self) -> Scores:
        return self.baseline_of(next(iter(self.scores), ""))

    def baseline_of(self, variant: str) -> Scores:
        """Returns the baseline's scores on a variant's own passages, which for a server may differ from a file's."""
        scores, measured = self.scores.get(variant, {}), self.measured_baseline
        of_float = {task: own.reference for task, own in scores.items() if own.reference and task not in measured}
        paired = {task: x for task, x in measured.items() if task not in scores or are_paired(task, scores[task], x)}
        return paired | of_float

    def passages(self, task: str) -> int:
        some = next(iter(self.scores.values()))
        return sum(len(scores.records) for name, scores in some.items() if self.owners.get(name, name) == task)

    def _conclude(self, report: VariantReport) -> None:
        undecided = [check for check in report.checks if check.verdict == UNDECIDED]
        if report.reference:
            report.status = REFERENCE if report.status == PASSED else report.status
        elif report.findings or any(check.verdict == FAILED for check in report.checks):
            report.status, report.exit_code = FAILED, 1
        elif report.status == PASSED and (undecided or report.why_unaudited or report.unheld):
            is_tolerated = self.recipe.warns_if_undecided and all(check.tolerable for check in undecided)
            report.status, report.exit_code = UNDECIDED, 0 if is_tolerated else 1

    def _why_a_gate_is_needed(self, report: VariantReport, ships: bool) -> str | None:
        """Returns why a variant that no gate or lock limits can't pass, or None if it can. It can pass beside gated
        variants, for which it may be the reference, and in the run that writes its first lock."""
        served = self.reports.get(report.serves or "")
        if not report.has_weights and not (report.audited and served and served.held):
            cause = "No gate holds the file that it serves" if report.serves else "A server's weights can't be audited"
            return f"{cause}, and no gate holds its scores. Add one."
        others = self.reports.values()
        checks_no_accuracy = any(x.checks for x in others) and not any(x.held or x.status == "error" for x in others)
        if ships or (checks_no_accuracy and not self.writes_lock):
            return "No gate or lock holds its accuracy. Add a gate that limits the loss, such as a `max` on a KL."
        return None

    @cached_property
    def _accuracy_rules(self) -> list[Rule]:
        metrics = {name: by_name(scores) for name, scores in self.scores.items()}
        return [rule for rule in self.recipe.rules if rule.limits_loss(metrics.get(rule.variant, {}))]

    @cached_property
    def _allowance(self) -> Allowance:
        ruin = {name: find_ruin(scores, self.baseline) for name, scores in self.scores.items()}
        for name, scores in self.spot_checks.items():
            ruin[name] += [replace(found, task=None) for found in find_ruin(scores, {})]
        # A spot check isn't run on the recipe's `baseline`, so if one finds ruin, that baseline may be ruined too.
        is_unknown = any(found.task is None for each in ruin.values() for found in each)
        is_intact = self.recipe.baseline is None or not (is_unknown or find_ruin(self.baseline, {}))
        # A ruined model can keep within a limit on loops or calls, so such a gate doesn't stand for its loss.
        rules = [rule for rule in self._accuracy_rules if rule.task != chat_health.TASK]
        return Allowance(ruin, rules, self.owners, is_intact)

    def _check_ruin(self, report: VariantReport) -> None:
        found = self._allowance.ruin[report.name]
        if found and self._allowance.allows(report.name):
            report.allowed_ruin = {ruin.metric: ruin.value for ruin in found}
        else:
            report.checks += map(Ruin.check, found)

    def _compare(self, report: VariantReport, scores: Scores) -> None:
        metrics, others = by_name(scores), by_name(self.baseline_of(report.name))
        report.comparisons = {name: compare(metric, others[name]) for name, metric in metrics.items() if name in others}

    def _check_scores(self, report: VariantReport, scores: Scores) -> None:
        metrics = by_name(scores)
        rules = [rule for rule in self.recipe.rules if rule.variant == report.name]
        for rule in rules:
            if rule.peer is None or rule.peer in self.scores:
                report.checks.append(self._decide(rule))
            elif not any(other.key == rule.key and other.peer in self.scores for other in rules):
                report.record_error(MachineError(f"It can't be compared with {rule.peer}, which did not run."))
                report.exit_code = self.reports[rule.peer].exit_code or report.exit_code
        if self.lock:
            report.checks += self.lock.checks(report.name, metrics, scores)
            if unlocked := self.lock.unlocked(report.name, metrics):
                report.record_error(InputError(f"The lock lacks {some_of(unlocked)}. Run again with --update-lock."))
        is_gated = any(rule.variant == report.name for rule in self._accuracy_rules)
        report.held = is_gated or any(check.rule == "lock" for check in report.checks)
        checked = {check.metric for check in report.checks}
        for name, metric in metrics.items():
            if name not in checked and not math.isfinite(metric.value):
                report.checks.append(Check(name, "finite", metric.value, None, False, "a number"))

    def _decide(self, rule: Rule) -> Check:
        metrics = self._metrics(rule.variant)
        if rule.metric == FILE_BYTES and rule.metric not in metrics:
            return unmeasurable(rule, "A server has no file. Narrow this gate with `where`.")
        if why := self.reports[rule.variant].unmeasured.get(rule.metric):
            return unmeasurable(rule, f"It has no value, since {why}.")
        if rule.metric not in metrics:
            return unmeasurable(rule, f"The task reported no such metric. It has {some_of(list(metrics), 8)}.")
        peer = self.reports.get(rule.peer or "")
        if peer and peer.reference and (peer.findings or self._allowance.ruin[peer.name]):
            return unmeasurable(rule, f"The reference {peer.name} is faulty or ruined, so it is no yardstick.")
        others = by_name(self.baseline_of(rule.variant)) if rule.peer is None else self._metrics(rule.peer)
        sides = [self.scores[name].get(rule.task) for name in (rule.variant, rule.peer) if name]
        if rule.peer and sides[0] and sides[1] and not are_paired(rule.task, sides[0], sides[1]):
            return unmeasurable(rule, f"It can't be compared with {rule.peer}: the two were asked different passages.")
        passages = 0 if rule.metric == FILE_BYTES else self.scores[rule.variant][rule.task].passages
        owner = self.owners.get(rule.task, rule.task)
        confidence = self.sample_sizes.confidence(owner, self.passages(owner))
        against = rule.peer or self.recipe.baseline_name
        is_bound = self._is_lower_bound(rule.variant, rule)
        has_exact_baseline = self.recipe.baseline is not None and not is_url(self.recipe.baseline)
        other_is_exact = not self._is_lower_bound(rule.peer, rule) if rule.peer else has_exact_baseline
        if is_bound and rule.is_paired and other_is_exact:
            return unmeasurable(rule, f"A server's KL is a lower bound, which can't be held to that of {against}.")
        check = decide(rule, metrics[rule.metric], others.get(rule.metric), against, passages, confidence)
        return replace(check, requirement=f"{check.requirement} (of a lower bound)") if is_bound else check

    def _is_lower_bound(self, variant: str, rule: Rule) -> bool:
        """Whether the rule's metric is a KL from a server's top log probabilities, which only bound the true KL."""
        is_divergence = rule.task in KL_TASKS and ".kl" in rule.metric
        return is_divergence and bool(self.reports[variant].runtime.get("top_logprobs"))

    def _metrics(self, variant: str) -> dict[str, Metric]:
        size = self.reports[variant].file_bytes  # a server has none
        sized = {} if size is None else {FILE_BYTES: Metric(size, None, higher_is_better=False)}
        return by_name(self.scores[variant]) | sized
