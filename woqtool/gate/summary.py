"""A report's first lines: whether to ship, why, and what to try next."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from woqtool.checkpoint.format import IMPORTED, source_name
from woqtool.evaluation.targets.interface import CHECKPOINT_ENGINES
from woqtool.gate.checks import FAILED, PASSED, UNDECIDED
from woqtool.gate.recipe import FILE_BYTES, Recipe, Variant
from woqtool.gate.report import Summary, VariantReport
from woqtool.text import counted, figure, some_of

MOST_REASONS = 3
STAGES = {
    "weights": "stored weights are wrong",
    "kernel": "results from woq's kernels are wrong",
    "runtime": "file is sound, and its runtime computes it wrongly",
    "config": "config differs from the source's",
    "tokenizer": "tokenizer differs from the source's",
    "template": "chat template differs from the source's",
}
WIDER = {2: 3, 3: 4, 4: 8}
WIDER_GGUF = {"2": "Q3_K_M", "3": "Q4_K_M", "4": "Q5_K_M", "5": "Q6_K", "6": "Q8_0"}  # by the digit in its name


def summarize(recipe: Recipe, reports: list[VariantReport], lock_written: bool) -> Summary:
    variants = {variant.name: variant for variant in recipe.variants}
    rerun = recipe.rerun
    failed, passed = ([report for report in reports if report.verdict == verdict] for verdict in (FAILED, PASSED))
    unsure = [report for report in reports if report.verdict in (UNDECIDED, "error")]
    if troubled := failed or unsure:
        explain = _why_failed if failed else _why_unsure
        reasons = [explain(recipe, variants[report.name], report, rerun) for report in troubled[:MOST_REASONS]]
        why = [f"{report.name}: {reason}" for report, (reason, _) in zip(troubled, reasons, strict=False)]
        if rest := [report.name for report in (*failed, *unsure)][len(reasons) :]:
            why.append(f"Not passed either: {some_of(rest)}.")
        why += [f"Passed: {some_of([report.name for report in passed])}."] if passed else []
        return Summary("Don't ship" if failed else "Can't tell", why, reasons[0][1])
    checks = sum(len(report.checks) for report in passed)
    if not checks and not lock_written:
        return Summary("Can't tell", ["No check ran: every variant that has one was skipped."], f"{rerun} --check")
    scored = [report for report in passed if any(check.metric != FILE_BYTES for check in report.checks)]
    smallest = min(scored or passed, key=lambda report: report.file_bytes or 0)
    audited = [report.name for report in passed if report.audited]
    why = [f"The audit found no fault in {some_of(audited)}."] if audited else []
    if servers := [report.name for report in passed if not report.has_weights]:
        why.append(f"A server's weights can't be audited, so only scores hold {some_of(servers)}.")
    why += [f"{counted(checks, 'check')} of the recipe passed."] if checks else []
    if unscored := [report.name for report in passed if report not in scored and not lock_written]:
        why.append(f"No gate holds the accuracy of {some_of(unscored)}.")
    if loose := [report.name for report in passed if report.unrecorded_layers]:
        why.append(
            f"In {some_of(loose)} it can see only large faults, since nothing records how the weights were solved."
        )
    if skipped := [report.name for report in reports if report.verdict == "skipped"]:
        why.append(f"Skipped, so not checked: {some_of(skipped)}.")
    if shipped := [report.shipped for report in passed if report.shipped]:
        why.append(f"Wrote {some_of(shipped)}, with a model card and a Modelfile.")
        return Summary("Ship", why, shlex.join(["llama-server", "-m", shipped[0]]))
    if given := variants[smallest.name].given:
        return Summary("Ship", why, shlex.join(["woq", "inspect", given.label]) if given.has_weights else None)
    return Summary("Ship", why, _quantize(recipe, variants[smallest.name]))


def _why_failed(recipe: Recipe, variant: Variant, report: VariantReport, rerun: str) -> tuple[str, str | None]:
    if report.findings:
        return _why_faulty(recipe, variant, report.findings)
    check = next(check for check in report.checks if check.verdict == FAILED)
    reason = f"{check.metric} is {figure(check.value)}, and must be {check.requirement}. {check.note or ''}".rstrip()
    if check.rule == "lock":
        return f"{reason} If the change is meant, lock the new scores.", f"{rerun} --update-lock"
    changes = _more_accurate(variant.settings) if _can_remake(variant) else {}
    if check.metric == FILE_BYTES or check.limit is None or check.note or not changes:
        return f"{reason} Change the recipe.", rerun
    return f"{reason} More bits, or calibration, would lose less.", _quantize(recipe, variant, **changes)


def _why_faulty(recipe: Recipe, variant: Variant, findings: list[dict[str, Any]]) -> tuple[str, str | None]:
    stage = findings[0]["stage"]
    places = list(dict.fromkeys(finding["layer"] for finding in findings if finding["stage"] == stage))
    reason = f"its {STAGES[stage]}, in {some_of(places, 2)}. {findings[0]['message']}"
    if all(finding["id"] for finding in findings):
        ids = ", ".join(dict.fromkeys(finding["id"] for finding in findings))
        reason += f" If that is meant, add `accept: [{ids}]` to the recipe."
    if stage == "kernel":
        return reason, "woq doctor"
    if stage == "runtime" or not _can_remake(variant):
        return reason, recipe.rerun
    if variant.settings["gguf_type"]:
        return reason, _quantize(recipe, variant) + (
            " -o again.gguf" if variant.given else " && woq diagnose packed.gguf"
        )
    return reason, _quantize(recipe, variant) + (" -o again.safetensors" if variant.given else " && woq diagnose")


def _can_remake(variant: Variant) -> bool:
    """Whether `woq quantize` would give a file of its kind."""
    return variant.given is None or variant.given.engines is CHECKPOINT_ENGINES or bool(variant.settings["gguf_type"])


def _quantize(recipe: Recipe, variant: Variant, **changes: Any) -> str:
    command = recipe.command(variant.settings | changes, source_name(variant.given.origin) if variant.given else None)
    folder = recipe.path.parent  # which its paths are relative to
    return command if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && {command}"


def _more_accurate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The next setting to try, if any is left."""
    if settings["method"] in ("rtn", "quick", IMPORTED, None):
        return {"method": "gptq"}
    if type(settings["target_size"]) is int:
        return {"target_size": settings["target_size"] * 11 // 10}
    if settings["gguf_type"]:
        wider = WIDER_GGUF.get(re.sub(r"\D", "", str(settings["gguf_type"]))[:1])
        return {"gguf_type": wider} if wider else {}
    if settings["target_bits"] and settings["target_bits"] < 8:
        return {"target_bits": min(settings["target_bits"] + 0.5, 8)}
    if settings["bits"] in WIDER:
        return {"bits": WIDER[settings["bits"]]}
    return {} if settings["head_bits"] == "none" else {"head_bits": "none"}


def _why_unsure(recipe: Recipe, variant: Variant, report: VariantReport, rerun: str) -> tuple[str, str]:
    if report.verdict == "error":
        return f"it could not run. {report.reason}", f"{rerun} --check"
    if report.why_unaudited:
        return f"it was not audited. {report.why_unaudited}", rerun
    check = next(check for check in report.checks if check.verdict == UNDECIDED)
    way_out = "Raise `limit` or leave it out" if recipe.eval.limit else "Give the task more data, or widen the margin"
    return f"{check.metric} is undecided. {check.note} {way_out}.", rerun
