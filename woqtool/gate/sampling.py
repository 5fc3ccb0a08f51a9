"""Sequential testing: a task without a `limit` is scored on a sample that doubles until its checks are decided.

The final analysis, on all the data, uses the usual 95% interval, which errs 2.5% of the time on either side. The
interim analyses share another 2.5% (a Bonferroni correction), so the overall error rate stays within 5%. That holds
for sorted data too, since each sample is drawn at random from all the data.
"""

from collections.abc import Collection

from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.paired import CONFIDENCE

INTERIM_ANALYSES = 6
INTERIM_CONFIDENCE = 1 - (1 - CONFIDENCE) / INTERIM_ANALYSES
FIRST_SAMPLE = 250  # in passages
FIRST_BUILTIN_SAMPLE = 32  # smaller, since a built-in task scores many tokens in each passage


class SampleSizes:
    def __init__(self, tasks: Collection[str]) -> None:
        """`tasks` may stop early. A task that is absent from `limits` is not sampled."""
        self.limits = {task: FIRST_BUILTIN_SAMPLE if task in BUILTIN_TASKS else FIRST_SAMPLE for task in tasks}
        self._last_interim = {task: limit * 2 ** (INTERIM_ANALYSES - 1) for task, limit in self.limits.items()}
        self._previous_passages: dict[str, int] = {}

    def is_sequential(self, task: str) -> bool:
        return task in self._last_interim

    def confidence(self, task: str, passages: int) -> float:
        return INTERIM_CONFIDENCE if self._has_more(task, passages) else CONFIDENCE

    def take_more(self, task: str, passages: int) -> bool:
        """Doubles the sample of a task, of which `passages` have been scored. Returns False if no data is left."""
        if not self._has_more(task, passages):
            return False
        self._previous_passages[task] = passages
        self.limits[task] *= 2
        if self.limits[task] > self._last_interim[task]:
            del self.limits[task]
        return True

    def _has_more(self, task: str, passages: int) -> bool:
        """Whether unscored data may be left. The limit of an lm-eval group applies to each of its members, so the only
        sign that a group's data has ended is that its sample has stopped growing."""
        return task in self.limits and passages >= self.limits[task] and passages != self._previous_passages.get(task)
