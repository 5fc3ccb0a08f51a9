"""The model card of an exported folder, and the sections that a card of GGUFs shares with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from woqtool.base.text import (
    counted,
    describe_tested,
    figure,
    markdown_table,
    markdown_text,
    without_locations,
)
from woqtool.quant.layer import bits_per_weight
from woqtool.runtime.versions import LOADERS
from woqtool.storage.checkpoint.format import source_name
from woqtool.storage.checkpoint.reader import Checkpoint

USAGE = """```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder")
print(generate("The history of the telescope", max_new_tokens=32))
```"""


def model_card(checkpoint: Checkpoint, format_name: str, notes: Sequence[str], gate: Mapping[str, Any] | None) -> str:
    """Returns an exported folder's README. `gate` is this checkpoint's variant in a report.json."""
    bits = bits_per_weight(checkpoint.layers.values())
    summary = f"Quantized with woq{f' to {bits:.2f} bits per weight' if bits else ''}, and exported as {format_name}."
    needs = [f"It needs `pip install {' '.join(LOADERS[format_name])}`."] if format_name in LOADERS else []
    blocks = header(checkpoint.source, "transformers", format_name, summary)
    blocks += [
        *map(markdown_text, notes),
        "## Usage",
        *needs,
        USAGE,
        *settings_section(checkpoint.settings),
        "## Accuracy",
    ]
    if gate is None:
        return "\n\n".join([*blocks, "No gate's results came with this export.\n"])
    return (
        "\n\n".join([*blocks, *accuracy_section(gate, "The checkpoint behind this export", "woq's own kernels")]) + "\n"
    )


def header(
    source: Mapping[str, Any],
    library: str,
    format_name: str,
    summary: str,
    name: str | None = None,
    licence: str | None = None,
) -> list[str]:
    fields: dict[str, Any] = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["woq", format_name]}
    if "hub_id" in source:
        origin = source["adapter"] if "hub_id" in source.get("adapter", {}) else source
        relation = "finetune" if "adapter" in origin else "quantized"
        fields |= {"base_model": origin["hub_id"], "base_model_relation": relation}
    own = source.get("license")
    fields |= {"license": licence or own} if licence or own else {}
    terms = f"The source model's licence applies{f': {markdown_text(str(own))}' if own else ''}."
    terms += f" This model is published under {markdown_text(licence)}." if licence and licence != own else ""
    return [
        f"---\n{yaml.safe_dump(fields, allow_unicode=True)}---",
        f"# {publishable(name or source_name(source))}, quantized",
        f"{summary} {terms}",
    ]


def settings_section(settings: Mapping[str, Any]) -> list[str]:
    rows = [(key, str(value)) for key, value in settings.items() if value not in (None, [])]
    return ["## Settings", markdown_table(("Setting", "Value"), rows, 2)] if rows else []


def accuracy_section(gate: Mapping[str, Any], subject: str, runtime: str) -> list[str]:
    def verdict_of(check: Mapping[str, Any]) -> str:
        return check.get("verdict") or ("passed" if check["passed"] else "failed")

    def interval(name: str) -> str:
        ends = gate["comparisons"].get(name, {}).get("interval")
        return " to ".join(figure(end, "+") for end in ends or ())

    checks = [
        (verdict_of(c), c["metric"], without_locations(c["requirement"]), figure(c["value"])) for c in gate["checks"]
    ]
    findings = [(x["layer"], x["stage"], without_locations(x["message"])) for x in gate["findings"][:10]]
    scores = [
        (
            f"{task}.{metric}",
            f"{gate['passages'].get(task, 0):,}",
            figure(value),
            figure(gate["baseline"].get(task, {}).get(metric)),
            interval(f"{task}.{metric}"),
        )
        for task, metrics in gate["results"].items()
        for metric, value in metrics.items()
        if not metric.endswith("_stderr")
    ]
    verdict = "passed" if gate["verdict"] == "passed" else "**did not pass**"
    return [
        f"{subject} {verdict} the gate {markdown_text(gate['recipe'])}, on {runtime}.",
        *map(publishable, _caveats(gate)),
        markdown_table(("Metric", "Passages", "Score", "Baseline", "Difference, 95% interval"), scores, 1),
        *(publishable(describe_tested(task, facts)) for task, facts in gate.get("tested", {}).items()),
        *([markdown_table(("Result", "Metric", "Must be", "Value"), checks, 3)] if checks else []),
        *([markdown_table(("Fault in", "Stage", "Finding"), findings, 3)] if findings else []),
    ]


def _caveats(gate: Mapping[str, Any]) -> list[str]:
    """Returns sentences on what limits the verdict. A report from an earlier release may lack these keys."""
    found = ["No gate or lock held its accuracy."] if gate.get("held") is False else []
    for metric, value in gate.get("allowed_ruin", {}).items():
        found.append(f"Its {metric} of {figure(value)} is ruinous, and was left to the recipe's gates.")
    if gap := gate.get("audit_gap"):
        found.append(f"The audit was not whole. {gap}")
    if accepted := gate.get("accepted"):
        found.append(f"It differs from the source model in {counted(len(accepted), 'way')} that the recipe accepted.")
        found += [f"Accepted as {x['id']}, in {x['layer']}: {x['message']}" for x in accepted]
    return found + [f"Notice: {notice}" for notice in gate.get("notices", ())]


def publishable(text: str) -> str:
    return markdown_text(without_locations(text))
