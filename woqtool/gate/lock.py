"""The lock: scores that were once accepted, how far each may move before it matters, and digests that tell whether
anything has changed at all."""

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
from woqtool.gate.recipe import SHARES
from woqtool.gate.schema import Number, Strict, validate
from woqtool.gate.yaml_file import Dumper, YamlFile

HEADER = "# Scores accepted by `woq run --update-lock`. Commit this file: a later run fails if one leaves its range.\n"
FALSE_ALARM_RATE = 1e-4  # for each score
MOST_ERRORS = 10  # with very few passages the t quantile would allow anything
RELATIVE_FLOOR = 0.002  # the order of fp32 sums moves a score by about a hundredth of this
ABSOLUTE_FLOOR = 2e-6
FLIPS_FLOOR = 2.5  # answers or tokens that are all but tied


class LockedScore(Strict):
    value: Number
    low: Number
    high: Number


class Digests(Strict):
    checkpoint: str
    logits: str | None  # None where they depend on the machine: in bf16 compute, on the torch engine or on SYCL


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
        """None if it can't tell."""
        locked = self.exact.get(variant)
        if locked and locked.checkpoint != found.checkpoint:
            return ["checkpoint"]
        if not locked or not locked.logits or not found.logits:
            return None
        return [] if locked.logits == found.logits else ["logits"]

    def unlocked(self, variant: str, metrics: Mapping[str, Metric]) -> list[str]:
        """Scores that the lock should hold, and doesn't."""
        return [
            name
            for name, metric in metrics.items()
            if metric.tail is None and name not in self.variants.get(variant, {})
        ]

    def checks(self, variant: str, metrics: Mapping[str, Metric], tasks: Mapping[str, TaskScores]) -> list[Check]:
        checks = []
        for name, entry in self.variants.get(variant, {}).items():
            if name.rpartition(".")[0] in tasks:
                value = metrics[name].value if name in metrics else math.nan
                limit = entry.low if value < entry.value else entry.high
                requirement = f"from {figure(entry.low)} to {figure(entry.high)} (locked at {figure(entry.value)})"
                holds = entry.low <= value <= entry.high
                improved = (
                    not holds and math.isfinite(value) and (value > entry.value) == metrics[name].higher_is_better
                )
                note = (
                    "It is better than the locked score. A lock fails on any change that matters." if improved else None
                )
                checks.append(Check(name, "lock", value, limit, holds, requirement, note=note))
        return checks


def require_replaceable(path: Path) -> None:
    """--update-lock replaces a lock of woq's, even an edited or damaged one, and no other file of that name."""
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
    """`exact` has the same variant's scores under fp32 compute. A quantile is too noisy to lock."""
    entries = {}
    for name, metric in metrics.items():
        if metric.tail is None:
            low, high = _allowed_range(metric, exact[name])
            if name.rpartition(".")[2].partition(",")[0] in SHARES:
                low, high = max(low, 0), min(high, 1)
            elif name.endswith(".kl"):
                low = max(low, 0)
            entries[name] = LockedScore(
                **{k: float(f"{v:.6g}") for k, v in {"value": metric.value, "low": low, "high": high}.items()}
            )
    return entries


def _allowed_range(metric: Metric, exact: Metric) -> tuple[float, float]:
    """A change in the last bit of a sum grows under rounded activations, layer by layer, until the two results are
    independent draws of the rounding noise. The distance from fp32 compute is one such draw, so it gives the size of
    that noise for this very model and text.
    """
    a, b = metric.samples, exact.samples
    if a is None or b is None:
        spread = 4 * abs(metric.value - exact.value) + (metric.stderr or 0) + 10 * RELATIVE_FLOOR * abs(metric.value)
        return metric.value - spread, metric.value + spread
    weight = float(a.weights.sum())
    noise = math.sqrt(2 * float(((a.totals - b.totals) ** 2).sum())) / weight
    spread = min(t_quantile(len(a.totals), 1 - FALSE_ALARM_RATE), MOST_ERRORS) * noise
    if a.exponential:
        return exp(a.ratio - spread - RELATIVE_FLOOR), min(exp(a.ratio + spread + RELATIVE_FLOOR), 1e308)
    if (a.totals == a.totals.round()).all():
        spread += FLIPS_FLOOR / weight
    spread += RELATIVE_FLOOR * abs(a.value) + ABSOLUTE_FLOOR
    return a.value - spread, a.value + spread
