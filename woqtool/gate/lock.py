"""The lock file: accepted scores, the range in which each may move, and digests that show whether anything changed."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import yaml
from pydantic import Field

from woqtool.base.errors import InputError
from woqtool.base.files import write_text
from woqtool.base.text import figure
from woqtool.evaluation.paired import t_quantile
from woqtool.evaluation.scores import Metric, TaskScores, exp
from woqtool.gate.checks import Check
from woqtool.gate.recipe import is_share, task_of
from woqtool.gate.schema import Number, Strict, validate
from woqtool.gate.yaml_file import Dumper, YamlFile

HEADER = "# Scores accepted by `woq run --update-lock`. Commit this file: a later run fails if one leaves its range.\n"
FALSE_ALARM_RATE = 1e-4  # for each score
MAX_STANDARD_ERRORS = 10  # caps the t quantile, which with very few passages would allow anything
RELATIVE_FLOOR = 0.002  # The order of fp32 sums moves a score by about a hundredth of this.
ABSOLUTE_FLOOR = 2e-6
FLIPS_FLOOR = 2.5  # how many answers or tokens may flip because they are almost tied


class LockedScore(Strict):
    value: Number
    low: Number
    high: Number

    def check(self, name: str, metric: Metric | None) -> Check:
        value = metric.value if metric else math.nan
        limit = self.low if value < self.value else self.high
        requirement = f"from {figure(self.low)} to {figure(self.high)} (locked at {figure(self.value)})"
        in_range = self.low <= value <= self.high
        note = None
        if metric and not in_range and math.isfinite(value) and (value > self.value) == metric.higher_is_better:
            note = "It is better than the locked score. A lock fails on any change that matters."
        return Check(name, "lock", value, limit, in_range, requirement, note=note)


class Digests(Strict):
    checkpoint: str
    logits: str | None  # None where logits depend on the machine: in bf16 compute, on the torch engine or on SYCL


class Lock(Strict):
    version: Literal[1, 2]
    source: str | None
    data: dict[str, str]
    variants: dict[str, dict[str, LockedScore]]
    exact: dict[str, Digests] = Field(default_factory=dict)  # by variant. Version 1 has none

    def write(self, path: Path) -> None:
        text = yaml.dump(
            self.model_dump(), Dumper=Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=200
        )
        require_replaceable(path)
        write_text(path.resolve(), HEADER + text)

    def require_match(self, path: Path, source: str | None, data: Mapping[str, str], variants: list[str]) -> None:
        problems = ["another source model"] if source != self.source else []
        problems += [f"other data, or another limit or context, for {t}" for t in data if data[t] != self.data.get(t)]
        problems += [f"a run without the variant {name}" for name in variants if name not in self.variants]
        if problems:
            raise InputError(f"{path} was made for {problems[0]}. If that is meant, run again with --update-lock.")

    def changes(self, variant: str, found: Digests) -> list[str] | None:
        """Returns what has changed since the lock ("checkpoint" or "logits"), or None if that can't be known."""
        locked = self.exact.get(variant)
        if locked and locked.checkpoint != found.checkpoint:
            return ["checkpoint"]
        if not locked or not locked.logits or not found.logits:
            return None
        return [] if locked.logits == found.logits else ["logits"]

    def unlocked(self, variant: str, metrics: Mapping[str, Metric]) -> list[str]:
        """Returns the names of the scores that the lock lacks. Quantiles are never locked, so they don't count."""
        locked = self.variants.get(variant, {})
        return [name for name, metric in metrics.items() if metric.tail is None and name not in locked]

    def checks(self, variant: str, metrics: Mapping[str, Metric], tasks: Mapping[str, TaskScores]) -> list[Check]:
        locked = self.variants.get(variant, {})
        return [entry.check(name, metrics.get(name)) for name, entry in locked.items() if task_of(name) in tasks]


def require_replaceable(path: Path) -> None:
    """Raises unless --update-lock may write `path`. It replaces woq's locks, even damaged ones, and no other file."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    with suppress(InputError, OSError):
        if HEADER.partition(".")[0].encode() in path.read_bytes() or read_lock(path):
            return
    raise InputError(f"{path} is not a lock of woq's, so it is never replaced. Move it away, or rename the recipe.")


def read_lock(path: Path) -> Lock:
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{path} is a link to {path.readlink()}, which does not exist. Restore that, or remove the link."
        )
    try:
        return validate(YamlFile(path), Lock)
    except InputError as error:
        raise InputError(f"{error} Or write the lock afresh, with --update-lock.") from None


def lock_entries(metrics: Mapping[str, Metric], exact: Mapping[str, Metric]) -> dict[str, LockedScore]:
    """Returns each metric's allowed range. `exact` has the scores in fp32 compute, except for those of a server's own
    answers. A quantile is too noisy to lock."""
    entries = {}
    for name, metric in metrics.items():
        if metric.tail is None:
            low, high = _allowed_range(metric, exact[name]) if name in exact else _range_of_new_answers(metric)
            if is_share(name):
                low, high = max(low, 0), min(high, 1)
            elif name.endswith(".kl"):
                low = max(low, 0)
            value, low, high = (float(f"{number:.6g}") for number in (metric.value, low, high))
            entries[name] = LockedScore(value=value, low=low, high=high)
    return entries


def _range_of_new_answers(metric: Metric) -> tuple[float, float]:
    """Returns the range of a score on a server's own answers. Its batches and its build can break a tie differently,
    after which an answer goes another way, so a later run is like a new sample."""
    assert metric.samples is not None
    totals = metric.samples.totals
    errors = min(t_quantile(max(len(totals) - 1, 1), 1 - FALSE_ALARM_RATE), MAX_STANDARD_ERRORS)
    spread = errors * (abs(metric.value) if metric.stderr is None else metric.stderr) + ABSOLUTE_FLOOR
    if (totals == totals.round()).all():
        spread += FLIPS_FLOOR / float(metric.samples.weights.sum())
    return metric.value - spread, metric.value + spread


def _allowed_range(metric: Metric, exact: Metric) -> tuple[float, float]:
    """Returns the range in which rounding noise alone can move a score.

    With rounded activations, a change in the last bit of a sum grows from layer to layer, until two results are
    independent draws of the noise. The distance from fp32 compute is one such draw, for this very model and text.
    """
    a, b = metric.samples, exact.samples
    if a is None or b is None:
        spread = 4 * abs(metric.value - exact.value) + (metric.stderr or 0) + 10 * RELATIVE_FLOOR * abs(metric.value)
        return metric.value - spread, metric.value + spread
    weight = float(a.weights.sum())
    noise = math.sqrt(2 * float(((a.totals - b.totals) ** 2).sum())) / weight
    spread = min(t_quantile(len(a.totals), 1 - FALSE_ALARM_RATE), MAX_STANDARD_ERRORS) * noise
    if a.exponential:
        return exp(a.ratio - spread - RELATIVE_FLOOR), min(exp(a.ratio + spread + RELATIVE_FLOOR), 1e308)
    if (a.totals == a.totals.round()).all():
        spread += FLIPS_FLOOR / weight
    spread += RELATIVE_FLOOR * abs(a.value) + ABSOLUTE_FLOOR
    return a.value - spread, a.value + spread
