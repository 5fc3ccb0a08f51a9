"""From the variants' scores and findings to their verdicts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from woqtool.errors import InputError, MachineError
from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.paired import compare
from woqtool.evaluation.scores import Metric, Scores, by_name
from woqtool.gate.checks import FAILED, UNDECIDED, Check, Sample, decide, unmeasurable
from woqtool.gate.lock import Lock
from woqtool.gate.recipe import FILE_BYTES, Recipe, Rule
from woqtool.gate.report import VariantReport
from woqtool.gate.sampling import Looks
from woqtool.text import some_of


@dataclass(frozen=True)
class Judge:
    recipe: Recipe
    lock: Lock | None
    looks: Looks
    reports: Mapping[str, VariantReport]
    scores: Mapping[str, Scores]  # of the variants that ran
    baseline: Scores
    owners: Mapping[str, str]  # the recipe's task for each that is scored, which may be a member of a group

    def judge(self, report: VariantReport) -> None:
        if report.name in self.scores:
            self._check(report, self.scores[report.name])
        if report.findings or any(check.verdict == FAILED for check in report.checks):
            report.status, report.exit_code = FAILED, 1
        elif report.passed and report.verdict == UNDECIDED and not self._is_tolerated(report):
            report.status, report.exit_code = UNDECIDED, int(self.recipe.undecided != "warn")

    def passages(self, task: str) -> int:
        """Of one of the recipe's tasks."""
        some = next(iter(self.scores.values()))
        return sum(len(scores.records) for name, scores in some.items() if self.owners.get(name, name) == task)

    def _is_tolerated(self, report: VariantReport) -> bool:
        return self.recipe.undecided is None and all(check.passed for check in report.checks)

    def _check(self, report: VariantReport, scores: Scores) -> None:
        metrics, others = by_name(scores), by_name(self.baseline)
        report.comparisons = {name: compare(metric, others[name]) for name, metric in metrics.items() if name in others}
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
        checked = {check.metric for check in report.checks}
        for name, metric in metrics.items():
            if name not in checked and not math.isfinite(metric.value):
                report.checks.append(Check(name, "finite", metric.value, None, False, "a number"))

    def _decide(self, rule: Rule) -> Check:
        metrics = self._metrics(rule.variant)
        if rule.metric == FILE_BYTES and rule.metric not in metrics:
            return unmeasurable(rule, "A server has no file. Narrow this gate with `where`.")
        if rule.metric not in metrics:
            return unmeasurable(rule, f"The task reported no such metric. It has {some_of(list(metrics), 8)}.")
        others = by_name(self.baseline) if rule.peer is None else self._metrics(rule.peer)
        sample = Sample(0)
        if rule.metric != FILE_BYTES:
            owner = self.owners.get(rule.task, rule.task)
            confidence = self.looks.confidence(owner, self.passages(owner))
            sample = Sample(self.scores[rule.variant][rule.task].passages, confidence)
        against = rule.peer or self.recipe.baseline_name
        is_bound = self._is_lower_bound(rule.variant, rule)
        other_is_exact = not self._is_lower_bound(rule.peer, rule) if rule.peer else self.recipe.baseline is not None
        if is_bound and rule.is_paired and other_is_exact:
            return unmeasurable(rule, f"A server's KL is a lower bound, which can't be held to that of {against}.")
        check = decide(rule, metrics[rule.metric], others.get(rule.metric), against, sample, self.recipe.version)
        return replace(check, requirement=f"{check.requirement} (of a lower bound)") if is_bound else check

    def _is_lower_bound(self, variant: str, rule: Rule) -> bool:
        is_divergence = rule.task in BUILTIN_TASKS and ".kl" in rule.metric
        return is_divergence and bool(self.reports[variant].runtime.get("top_logprobs"))

    def _metrics(self, variant: str) -> dict[str, Metric]:
        size = self.reports[variant].file_bytes  # a server has none
        sized = {} if size is None else {FILE_BYTES: Metric(size, None, higher_is_better=False)}
        return by_name(self.scores[variant]) | sized
