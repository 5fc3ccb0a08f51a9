"""A report's first lines: whether to ship, why, and what to try next."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from woqtool.base.text import counted, describe_runtime, falls_short, figure, some_of
from woqtool.gate.checks import FAILED, UNDECIDED
from woqtool.gate.recipe import FILE_BYTES, Recipe, Variant
from woqtool.gate.report import CANNOT_TELL, DO_NOT_SHIP, SHIP, RunReport, Summary, VariantReport
from woqtool.storage.checkpoint.format import IMPORTED, source_name
from woqtool.storage.checkpoint.reader import DEFAULT_PATH

MOST_REASONS = 3
STAGES = {
    "weights": "stored weights are wrong",
    "kernel": "results from woq's kernels are wrong",
    "runtime": "file is sound, and its runtime computes it wrongly",
    "config": "config differs from the source's",
    "tokenizer": "tokenizer differs from the source's",
    "template": "chat template differs from the source's",
}
SERVER_PLACES = (
    "chat template",
    "tokenizer",
    "vocabulary",
    "context",
    "model file",
    "logits",
    "sampling",
    "stop tokens",
)
WIDER = {2: 3, 3: 4, 4: 8}
WIDER_GGUF = {"2": "Q3_K_M", "3": "Q4_K_M", "4": "Q5_K_M", "5": "Q6_K", "6": "Q8_0"}  # by the type's first digit


def summarize(recipe: Recipe, run: RunReport) -> Summary:
    if any(report.status in (FAILED, UNDECIDED, "error") for report in run.variants):
        summary = _summarize_not_passed(recipe, run.variants)
    elif any(report.held for report in run.variants):
        summary = _summarize_passed(recipe, run.variants)
    elif run.lock_written:
        locked = "No gate holds the accuracy. The scores are locked as they are, and later runs fail if they drift."
        summary = Summary(CANNOT_TELL, [*_audit_result(run.variants), locked], recipe.rerun)
    else:
        why = ["No check ran: every variant that has one was skipped."]
        summary = Summary(CANNOT_TELL, why, f"{recipe.rerun} --check")
    return replace(summary, why=[*summary.why, *caveats(run)])


def caveats(run: RunReport) -> list[str]:
    """Returns the caveats of the decision. They quote no error and no evaluation text, so they may be published."""
    found = []
    for report in run.variants:
        if report.accepted:
            names = [f"{finding['id']} in {finding['layer']}" for finding in report.accepted]
            found.append(f"The recipe accepts {counted(len(names), 'finding')} of {report.name}: {some_of(names)}.")
        if report.allowed_ruin:
            scores = [f"{metric} is {figure(value)}" for metric, value in report.allowed_ruin.items()]
            found.append(f"The loss of {report.name} is ruinous, and is left to the recipe's gates: {some_of(scores)}.")
    if faulty := [report.name for report in run.variants if report.reference and report.findings]:
        found.append(f"The audit found faults in {some_of(faulty)}, which as a reference fails nothing.")
    if partial := [report.name for report in run.variants if report.audit_gap]:
        found.append(f"The audit of {some_of(partial)} is not whole.")
    if noticed := [report.name for report in run.variants if report.notices]:
        found.append(f"The format of {some_of(noticed)} can't match the source in every way. See the notices below.")
    asked = {task: context for task in run.tested if (context := run.context_of(task))}
    for context in dict.fromkeys(asked.values()):
        longest = max(run.tested[task]["longest"] for task in asked if asked[task] == context)
        if longest and falls_short(longest, context):
            found.append(f"The recipe asks for a context of {context:,}, and only {longest:,} tokens were reached.")
    return found


def _summarize_not_passed(recipe: Recipe, reports: list[VariantReport]) -> Summary:
    variants = {variant.name: variant for variant in recipe.variants}
    failed = [report for report in reports if report.status == FAILED]
    unsure = [report for report in reports if report.status in (UNDECIDED, "error")]
    troubled, explain = (failed, _why_failed) if failed else (unsure, _why_unsure)
    reasons = [explain(recipe, variants[report.name], report) for report in troubled[:MOST_REASONS]]
    why = [f"{report.name}: {reason}" for report, (reason, _) in zip(troubled, reasons, strict=False)]
    if rest := [report.name for report in (*failed, *unsure)][len(reasons) :]:
        why.append(f"Not passed either: {some_of(rest)}.")
    if passed := [report.name for report in reports if report.passed]:
        why.append(f"Passed: {some_of(passed)}.")
    return Summary(DO_NOT_SHIP if failed else CANNOT_TELL, why, reasons[0][1])


def _summarize_passed(recipe: Recipe, reports: list[VariantReport]) -> Summary:
    passed = [report for report in reports if report.passed]
    why = _audit_result(passed)
    if servers := [report.name for report in passed if not report.has_weights and not report.serves]:
        why.append(f"A server's weights can't be audited, so only scores hold {some_of(servers)}.")
    why += [f"{x.name} is faithful to {x.serves}, on {describe_runtime(x.runtime)}." for x in passed if x.serves]
    why.append(f"{counted(sum(len(report.checks) for report in passed), 'check')} of the recipe passed.")
    if unheld := [report.name for report in passed if not report.held]:
        why.append(f"No gate holds the accuracy of {some_of(unheld)}.")
    if skipped := [report.name for report in reports if report.status == "skipped"]:
        why.append(f"Skipped, so not checked: {some_of(skipped)}.")
    if shipped := [report.shipped for report in passed if report.shipped]:
        why.append(f"Wrote {some_of(shipped)}, with a model card and {'Modelfiles' if shipped[1:] else 'a Modelfile'}.")
        return Summary(SHIP, why, shlex.join(["llama-server", "-m", shipped[0]]))
    best = min((x for x in passed if x.held), key=lambda x: (bool(x.allowed_ruin), bool(x.serves), x.file_bytes or 0))
    variant = next(variant for variant in recipe.variants if variant.name == best.name)
    if given := variant.given:
        return Summary(SHIP, why, shlex.join(["woq", "inspect", given.label]) if given.has_weights else None)
    return Summary(SHIP, why, _quantize_command(recipe, variant))


def _audit_result(reports: list[VariantReport]) -> list[str]:
    """Describes the audit of variants that passed. A variant with an accepted finding is left to `caveats`."""
    clean = [report.name for report in reports if report.audited and not report.accepted]
    why = [f"The audit found no fault in {some_of(clean)}."] if clean else []
    if loose := [report.name for report in reports if report.unrecorded_layers]:
        cause = "nothing records how the weights were solved"
        why.append(f"In {some_of(loose)} the audit can see only large faults, since {cause}.")
    return why


def _why_failed(recipe: Recipe, variant: Variant, report: VariantReport) -> tuple[str, str | None]:
    """Returns why a variant failed, and a command to try next."""
    if report.findings:
        return _why_faulty(recipe, variant, report.findings)
    failed = [check for check in report.checks if check.verdict == FAILED]
    check = min(failed, key=lambda check: (check.rule == "lock", check.rule == "ruin"))
    reason = f"{check.metric} is {figure(check.value)}, and must be {check.requirement}."
    changes = _more_accurate(variant.settings) if variant.weights.format else {}
    if check.rule == "ruin":
        bound = "max" if (check.value or 0) > (check.limit or 0) else "min"
        reason += f" Use more bits or calibration, or if the loss is meant, add a gate with a `{bound}` on that score."
        return reason, _quantize_command(recipe, variant, **changes) if changes else recipe.rerun
    reason = f"{reason} {check.note or ''}".rstrip()
    if check.rule == "lock":
        return f"{reason} If the change is meant, lock the new scores.", f"{recipe.rerun} --update-lock"
    if check.metric == FILE_BYTES or check.limit is None or check.note or not changes:
        return f"{reason} Change the recipe.", recipe.rerun
    return f"{reason} More bits, or calibration, would lose less.", _quantize_command(recipe, variant, **changes)


def _why_faulty(recipe: Recipe, variant: Variant, findings: list[dict[str, Any]]) -> tuple[str, str | None]:
    stage = findings[0]["stage"]
    places = list(dict.fromkeys(finding["layer"] for finding in findings if finding["stage"] == stage))
    reason = f"its {STAGES[stage]}, in {some_of(places, 2)}. {findings[0]['message']}"
    if variant.serves and findings[0]["layer"] in SERVER_PLACES:
        reason = f"the server is not faithful to {variant.serves.name}. {findings[0]['message']}"
    if all(finding["id"] for finding in findings):
        ids = ", ".join(dict.fromkeys(finding["id"] for finding in findings))
        reason += f" If that is meant, add `accept: [{ids}]` to the recipe."
    if stage == "kernel":
        return reason, "woq doctor"
    if stage == "runtime" or not (kind := variant.weights.format):
        return reason, recipe.rerun
    command = _quantize_command(recipe, variant)
    if variant.given:
        return reason, f"{command} -o again{kind.suffix}"
    path = Path(DEFAULT_PATH).with_suffix(kind.suffix).name
    return reason, f"{command} && woq diagnose {path}".removesuffix(f" {DEFAULT_PATH}")


def _quantize_command(recipe: Recipe, variant: Variant, **changes: Any) -> str:
    command = recipe.command(variant.settings | changes, source_name(variant.given.origin) if variant.given else None)
    folder = recipe.path.parent  # The command's paths are relative to this folder.
    return command if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && {command}"


def _more_accurate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the next change of settings that should lose less accuracy, or {} if none is left."""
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


def _why_unsure(recipe: Recipe, variant: Variant, report: VariantReport) -> tuple[str, str]:
    """Returns why a variant is undecided or could not run, and a command to try next."""
    if report.verdict == "error":
        return f"it could not run. {report.reason}", f"{recipe.rerun} --check"
    undecided = [check for check in report.checks if check.verdict == UNDECIDED]
    if report.why_unaudited:
        state = "its audit left something out" if report.audit_gap else "it was not audited"
        reason = f"{state}. {report.why_unaudited}"
    elif report.unheld:
        reason = report.unheld
    else:
        check = min(undecided, key=lambda check: check.tolerable)
        more = "Raise `limit` or leave it out" if recipe.eval.limit else "Give the task more data, or widen the margin"
        reason = f"{check.metric} is undecided. {check.note} {more}."
    if poor := next((check for check in undecided if not check.tolerable), None):
        reason += f" Its {poor.metric} of {figure(poor.value)} is too poor for `undecided: warn` to let through."
    elif not recipe.warns_if_undecided:
        reason += " To exit 0 with a warning instead, add `undecided: warn` to the recipe."
    return reason, recipe.rerun
