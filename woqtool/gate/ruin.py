"""Finds ruin, a loss so large that it fails a variant without any gate, and decides whether the recipe allows it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from woqtool.base.text import figure
from woqtool.evaluation.builtin import BUILTIN_TASKS, KL_TASKS
from woqtool.evaluation.divergence import RUINOUS_KL
from woqtool.evaluation.paired import compare
from woqtool.evaluation.scores import Metric, Scores
from woqtool.gate.checks import RUINOUS_SHARE, Check
from woqtool.gate.recipe import Rule

RUINOUS_PERPLEXITY = 10  # times the baseline's perplexity. At 1.5 tokens a word, that is about RUINOUS_KL a token


@dataclass(frozen=True)
class Ruin:
    task: str | None  # None if it comes from the spot check, which stands in for all of the recipe's tasks
    metric: str
    value: float
    limit: float

    def check(self) -> Check:
        bound = f"{'at most' if self.value > self.limit else 'at least'} {figure(self.limit)} (past that it is ruinous)"
        note = "No gate allows so large a loss. A lock doesn't, nor does a comparison with another ruined file."
        if self.task is None:
            note += " woq measured it on a few passages of its own text, since no gate sets a fixed limit on the loss."
        return Check(self.metric, "ruin", self.value, self.limit, False, bound, note=note)


def find_ruin(scores: Scores, baseline: Scores) -> list[Ruin]:
    found = []
    for task, task_scores in scores.items():
        if task in BUILTIN_TASKS:
            kl = task_scores.metrics["kl"].value if task in KL_TASKS else 0
            if RUINOUS_KL < kl < math.inf:  # the `finite` check fails inf
                found.append(Ruin(task, f"{task}.kl", kl, RUINOUS_KL))
            continue
        others = baseline[task].metrics if task in baseline else {}
        for name, metric in task_scores.metrics.items():
            if name in others and (limit := _crossed_limit(metric, others[name])) is not None:
                found.append(Ruin(task, f"{task}.{name}", metric.value, limit))
    return found


def _crossed_limit(metric: Metric, other: Metric) -> float | None:
    """Returns the limit of ruin if an lm-eval score is past it, and otherwise None. The paired confidence interval must
    confirm a loss, since a few passages can halve a score by chance."""
    if metric.samples is None or (interval := compare(metric, other).interval) is None:
        return None
    if metric.samples.exponential:
        limit = RUINOUS_PERPLEXITY * other.value
        return limit if metric.value > limit and interval[0] > 0 else None
    limit = (1 - RUINOUS_SHARE) * other.value
    return limit if metric.higher_is_better and 0 <= metric.value < limit and interval[1] < 0 else None


@dataclass(frozen=True)
class Allowance:
    """Decides which ruined variants the recipe allows. A gate allows ruin if it limits the loss on a ruined task,
    against a fixed number or a model that is itself intact or allowed. That gate's check then decides the variant."""

    ruin: Mapping[str, list[Ruin]]  # by variant, for the variants that ran
    rules: Sequence[Rule]  # only the rules that limit a loss of accuracy
    owners: Mapping[str, str]  # maps a member of an lm-eval group to the recipe's task
    baseline_is_intact: bool

    def allows(self, variant: str, visited: frozenset[str] = frozenset()) -> bool:
        tasks = {ruin.task and self.owners.get(ruin.task, ruin.task) for ruin in self.ruin[variant]}
        return any(
            self._has_valid_reference(rule, visited | {variant})
            for rule in self.rules
            if rule.variant == variant and tasks & {None, self.owners.get(rule.task, rule.task)}
        )

    def _has_valid_reference(self, rule: Rule, visited: frozenset[str]) -> bool:
        if rule.peer is None:
            return not rule.is_paired or self.baseline_is_intact
        if rule.peer in visited or rule.peer not in self.ruin:
            return False
        return not self.ruin[rule.peer] or self.allows(rule.peer, visited)
