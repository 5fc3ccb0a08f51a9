"""How well another format fits a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.contents import Contents, is_expert

FUSED_EXPERT_TYPES = ("granitemoe", "granitemoeshared", "granitemoehybrid", "granitemoe_swa")


@dataclass
class Fit:
    bytes: int = 0  # the size of the export's tensors
    problems: list[str] = field(default_factory=list)  # why the export can't be written, each with a remedy
    notes: list[str] = field(default_factory=list)  # what changes in form, and not in value
    rounding: str | None = None  # what changes in value, with a remedy
    runtimes: list[str] = field(default_factory=list)  # the programs that load it
    fp16_scales: Sequence[fmt.PackedLayer] = ()  # the layers whose scales become fp16

    def refuse(self, layers: Sequence[fmt.PackedLayer], reason: str, way_out: str) -> None:
        if layers:
            self.problems.append(f"{reason}, as in {layers[0].name}. {way_out}")

    def need_fp16_scales(self, layers: Sequence[fmt.PackedLayer]) -> None:
        self.fp16_scales = layers
        if any(layer.grid.scale_dtype == "fp32" for layer in layers):
            self.rounding = "fp32 scales are rounded to fp16. Quantize with --scale-dtype fp16 to avoid that."

    def note_float_ends(self, contents: Contents) -> None:
        if len(contents.linears) < len(contents.layers):
            self.notes.append("The head and the embedding become floats.")

    def note_experts(self, contents: Contents) -> None:
        if any(map(is_expert, contents.layers)):
            self.notes.append("Experts are packed one by one, as vLLM takes them. transformers may leave them random.")

    def loads_in(self, runtimes: Sequence[str], vllm_refusal: str | None) -> None:
        """vLLM joins `runtimes` unless there is a `vllm_refusal`, which says why not and what to do."""
        self.runtimes = [*runtimes] if vllm_refusal else [*runtimes, "vLLM"]
        if vllm_refusal:
            self.notes.append(f"It loads in {' and '.join(runtimes)}, and not in vLLM. {vllm_refusal}")

    def summary(self) -> dict[str, Any]:
        verdict = "impossible" if self.problems else "rounded" if self.rounding else "exact"
        remarks = self.problems or [*filter(None, [self.rounding]), *self.notes]
        return {
            "fit": verdict,
            "bytes": None if self.problems else self.bytes,
            "remarks": remarks,
            "runtimes": [] if self.problems else self.runtimes,
        }
