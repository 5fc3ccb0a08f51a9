"""`--update-lock`. Only a run that passed is locked, since a fault would be taken for noise and widen its own range."""

from contextlib import suppress
from dataclasses import replace

from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.base.text import some_of
from woqtool.evaluation import chat_health
from woqtool.evaluation.scores import Scores, by_name
from woqtool.gate.judge import Judge
from woqtool.gate.lock import Digests, Lock, LockedScore, lock_entries, read_lock
from woqtool.gate.recipe import Recipe, Variant
from woqtool.gate.report import RunReport
from woqtool.gate.results import Results


def write_lock(judge: Judge, results: Results, report: RunReport, source: str | None, data: dict[str, str]) -> None:
    recipe, scores = judge.recipe, judge.scores
    entries: dict[str, tuple[dict[str, LockedScore], Digests]] = {}
    for variant, result in zip(recipe.variants, report.variants, strict=True):
        if (
            variant.name in scores
            and not variant.is_reference
            and not any(other.exit_code for other in report.variants)
        ):
            try:
                entries[variant.name] = _locked_scores(results, variant, scores[variant.name]), results.digests(variant)
            except Exception as error:
                result.record_error(error)
    if any(other.exit_code for other in report.variants) or not entries:
        notice(f"{recipe.lock_path} was not written, since the run did not pass.")
        return
    lock = _surviving_lock(recipe, source, data)
    # Every ISA gives the same results, so a variant skipped for its ISA takes the entry of one that differs only there.
    twins = {_without_isa(variant): entries[variant.name] for variant in recipe.variants if variant.name in entries}
    for variant in recipe.judged:
        if entry := entries.get(variant.name) or twins.get(_without_isa(variant)):
            lock.variants[variant.name], lock.exact[variant.name] = entry
    lock.write(recipe.lock_path)
    report.lock_written = True


def _locked_scores(results: Results, variant: Variant, scores: Scores) -> dict[str, LockedScore]:
    entries = lock_entries(by_name(scores), by_name(_fp32_scores(results, variant, scores)))
    if loose := [name for name, entry in entries.items() if entry.high - entry.low > abs(entry.value) > 0]:
        notice(f"The lock holds {some_of(loose)} of {variant.name} only loosely. More passages would tighten it.")
    return entries


def _fp32_scores(results: Results, variant: Variant, scores: Scores) -> Scores:
    """Returns a variant's scores in fp32 compute. If no engine can run it so, returns `scores` without their
    per-passage values, and the lock's range then rests on the standard error. A server's own answers are left out."""
    is_server = variant.given is not None and not variant.given.has_weights
    if variant.options.engine == "llama.cpp":
        with suppress(InputError):
            return results.score(replace(variant, options=replace(variant.options, engine="torch")))[0]
    elif not is_server:
        if variant.options.engine == "transformers":
            return scores
        return results.score(replace(variant, options=replace(variant.options, compute="fp32", kv_dtype="auto")))[0]
    return {
        name: replace(task, metrics={key: replace(metric, samples=None) for key, metric in task.metrics.items()})
        for name, task in scores.items()
        if not task.runtime.get("on_policy") and not (name == chat_health.TASK and is_server)
    }


def _surviving_lock(recipe: Recipe, source: str | None, data: dict[str, str]) -> Lock:
    """Returns the old lock's entries that still apply, so a variant skipped here keeps what was locked elsewhere."""
    lock = Lock(version=2, source=source, data=data, variants={})
    with suppress(InputError):
        old = read_lock(recipe.lock_path)
        old.require_match(recipe.lock_path, source, data, [])
        names = [variant.name for variant in recipe.judged]
        lock.variants = {name: old.variants[name] for name in names if name in old.variants}
        lock.exact = {name: old.exact[name] for name in names if name in old.exact}
    return lock


def _without_isa(variant: Variant) -> object:
    return variant.weights, replace(variant.options, isa=None)
