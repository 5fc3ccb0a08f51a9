"""The model card of an exported folder."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from woqtool.checkpoint.reader import Checkpoint
from woqtool.checkpoint.summary import bits_per_weight
from woqtool.text import figure, markdown_table, markdown_text

MARK = "<!-- Exported by woq. -->"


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
    bits = bits_per_weight(checkpoint.layers.values())
    settings = [(key, str(value)) for key, value in checkpoint.settings.items() if value not in (None, [])]
    blocks = [
        f"---\n{yaml.safe_dump(front, allow_unicode=True)}---\n{MARK}",
        f"# {markdown_text(name)}, quantized",
        f"Quantized with woq{f' to {bits:.2f} bits per weight' if bits else ''}, and exported as {format_name}. "
        "The source model's licence applies.",
        *map(markdown_text, notes),
        "## Settings",
        markdown_table(("Setting", "Value"), settings, 2),
        "## Accuracy",
    ]
    if gate is None:
        return "\n\n".join([*blocks, "No gate's results came with this export.\n"])
    checks = [
        ("passed" if check["passed"] else "failed", check["metric"], check["requirement"], figure(check["value"]))
        for check in gate["checks"]
    ]
    scores = [
        (f"{task}.{metric}", figure(value), figure(gate["baseline"].get(task, {}).get(metric)))
        for task, metrics in gate["results"].items()
        for metric, value in metrics.items()
        if not metric.endswith("_stderr")
    ]
    verdict = "passed" if gate["passed"] else "**did not pass**"
    blocks += [
        f"The checkpoint behind this export {verdict} the gate {markdown_text(gate['recipe'])}, on woq's own kernels.",
        markdown_table(("Metric", "Score", "Baseline"), scores, 1),
        *([markdown_table(("Result", "Metric", "Must be", "Value"), checks, 3)] if checks else []),
    ]
    return "\n\n".join(blocks) + "\n"
