"""The model card of an exported folder."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from woqtool.checkpoint.reader import Checkpoint
from woqtool.checkpoint.summary import bits_per_weight
from woqtool.text import figure, markdown_table, markdown_text

MARK = "<!-- Exported by woq. -->"
PACKAGES = {"compressed-tensors": "compressed-tensors", "gptq": "gptqmodel optimum", "awq": "gptqmodel"}
USAGE = """```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder")
print(generate("The history of the telescope", max_new_tokens=32))
```"""


def model_card(checkpoint: Checkpoint, format_name: str, notes: Sequence[str], gate: Mapping[str, Any] | None) -> str:
    """`gate` is this checkpoint's variant in a report.json."""
    source = checkpoint.source
    name = checkpoint.source_name
    front: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["woq", format_name],
    }
    if "hub_id" in source:
        origin = source["adapter"] if "hub_id" in source.get("adapter", {}) else source
        relation = "finetune" if "adapter" in origin else "quantized"
        front |= {"base_model": origin["hub_id"], "base_model_relation": relation}
    licence = source.get("license")
    front |= {"license": licence} if licence else {}
    bits = bits_per_weight(checkpoint.layers.values())
    settings = [(key, str(value)) for key, value in checkpoint.settings.items() if value not in (None, [])]
    blocks = [
        f"---\n{yaml.safe_dump(front, allow_unicode=True)}---\n{MARK}",
        f"# {markdown_text(name)}, quantized",
        f"Quantized with woq{f' to {bits:.2f} bits per weight' if bits else ''}, and exported as {format_name}. "
        f"The source model's licence applies{f': {markdown_text(str(licence))}' if licence else ''}.",
        *map(markdown_text, notes),
        "## Usage",
        *([f"It needs `pip install {PACKAGES[format_name]}`."] if format_name in PACKAGES else []),
        USAGE,
        "## Settings",
        markdown_table(("Setting", "Value"), settings, 2),
        "## Accuracy",
    ]
    if gate is None:
        return "\n\n".join([*blocks, "No gate's results came with this export.\n"])
    return "\n\n".join([*blocks, *_accuracy(gate)]) + "\n"


def _accuracy(gate: Mapping[str, Any]) -> list[str]:
    def verdict_of(check: Mapping[str, Any]) -> str:
        return check.get("verdict") or ("passed" if check["passed"] else "failed")

    def interval(name: str) -> str:
        ends = gate["comparisons"].get(name, {}).get("interval")
        return " to ".join(figure(end, "+") for end in ends or ())

    checks = [(verdict_of(c), c["metric"], c["requirement"], figure(c["value"])) for c in gate["checks"]]
    findings = [(finding["layer"], finding["stage"], finding["message"]) for finding in gate["findings"][:10]]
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
        f"The checkpoint behind this export {verdict} the gate {markdown_text(gate['recipe'])}, on woq's own kernels.",
        markdown_table(("Metric", "Passages", "Score", "Baseline", "Difference, 95% interval"), scores, 1),
        *([markdown_table(("Result", "Metric", "Must be", "Value"), checks, 3)] if checks else []),
        *([markdown_table(("Fault in", "Stage", "Finding"), findings, 3)] if findings else []),
    ]
