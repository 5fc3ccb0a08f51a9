"""How many passages a run takes of each task, where the recipe doesn't say: more, until its checks are decided.

Each look is another chance to err. The last, at all the data, uses the usual 95% interval, which errs 2.5% of the time
on either side. The early looks share another 2.5%, so the whole stays within 5%. That holds for sorted data too,
since an early look takes a random sample of all of it.
"""

from collections.abc import Collection

from woqtool.evaluation.builtin import BUILTIN_TASKS
from woqtool.evaluation.paired import CONFIDENCE

EARLY_LOOKS = 6  # each at twice the passages of the one before
EARLY_CONFIDENCE = 1 - (1 - CONFIDENCE) / EARLY_LOOKS
FIRST_LOOK = 250
FIRST_BUILTIN_LOOK = 32  # its passages have many tokens each


class Looks:
    def __init__(self, tasks: Collection[str]) -> None:
        """`tasks` are those that may stop early."""
        self.limits = {task: FIRST_BUILTIN_LOOK if task in BUILTIN_TASKS else FIRST_LOOK for task in tasks}
        self._last = {task: limit * 2 ** (EARLY_LOOKS - 1) for task, limit in self.limits.items()}
        self._earlier: dict[str, int] = {}

    def may_grow(self, task: str) -> bool:
        return task in self._last

    def confidence(self, task: str, passages: int) -> float:
        return EARLY_CONFIDENCE if self._has_more(task, passages) else CONFIDENCE

    def take_more(self, task: str, passages: int) -> bool:
        """False if the data has ended."""
        if not self._has_more(task, passages):
            return False
        self._earlier[task] = passages
        self.limits[task] *= 2
        if self.limits[task] > self._last[task]:
            del self.limits[task]
        return True

    def _has_more(self, task: str, passages: int) -> bool:
        """A group's limit is for each of its tasks, so its end shows only in that it has stopped growing."""
        return task in self.limits and passages >= self.limits[task] and passages != self._earlier.get(task)
