"""What a checkpoint holds or will hold, and how well a format fits it. Neither needs a weight, or torch."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from woqtool.base.text import parse_json
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.format import EXPERTS
from woqtool.storage.checkpoint.plan import CheckpointPlan
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.safetensors import TensorSpec

FUSED_EXPERT_TYPES = ("granitemoe", "granitemoeshared", "granitemoehybrid", "granitemoe_swa")


@dataclass(frozen=True)
class Contents:
    layers: Sequence[fmt.PackedLayer]
    floats: Mapping[str, TensorSpec]  # only the tensors that the model uses
    resolved: Callable[[str], dict[str, Any]]  # gives config.json or tokenizer.json, or {} if there is none

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Contents":
        return cls(list(checkpoint.layers.values()), checkpoint.used_floats, functools.cache(checkpoint.resolved))

    @classmethod
    def planned(cls, plan: CheckpointPlan) -> "Contents":
        resolved = functools.cache(lambda name: parse_json(plan.blobs.get(fmt.RESOLVED + name, b"{}"), name))
        return cls(list(plan.layers.values()), plan.used_floats, resolved)

    @property
    def model_type(self) -> str:
        return str(self.resolved("config.json").get("model_type"))

    @property
    def linears(self) -> list[fmt.PackedLayer]:
        return [layer for layer in self.layers if layer.role == "linear"]

    @property
    def block_linears(self) -> list[fmt.PackedLayer]:
        return [layer for layer in self.linears if _stack_of(layer.name)]

    @property
    def skipped(self) -> list[str]:
        """The blocks' matrices that were left as floats, routers apart."""
        stacks = {_stack_of(layer.name) for layer in self.block_linears}
        matrices = [name for name, spec in self.floats.items() if len(spec.shape) == 2 and name.endswith(".weight")]
        experts = [name for name, spec in self.floats.items() if len(spec.shape) == 3 and EXPERTS in name]
        names = [name.removesuffix(".weight") for name in (*matrices, *experts)]
        return [name for name in names if _stack_of(name) in stacks and name.split(".")[-1] not in fmt.ROUTERS]

    def float_bytes(self, packed: Sequence[fmt.PackedLayer]) -> int:
        """Returns the size of all the floats in an export that packs only these layers."""
        names = {layer.name for layer in packed}
        expanded = sum(4 * layer.n * layer.k for layer in self.layers if layer.name not in names)
        return expanded + sum(spec.nbytes for spec in self.floats.values())


def is_expert(layer: fmt.PackedLayer) -> bool:
    return EXPERTS in layer.name


def _stack_of(name: str) -> str | None:
    found = re.match(r"(.*?)\.\d+\.", name)
    return found[1] if found else None


@dataclass
class Fit:
    bytes: int = 0  # the size of the export's tensors
    problems: list[str] = field(default_factory=list)  # why it can't be written, each with its way out
    notes: list[str] = field(default_factory=list)  # what changes in form, and not in value
    rounding: str | None = None  # what changes in value, with its way out
    runtimes: list[str] = field(default_factory=list)  # the programs that load it
    fp16_scales: Sequence[fmt.PackedLayer] = ()  # the layers whose scales become fp16

    def refuse(self, layers: Sequence[fmt.PackedLayer], reason: str, way_out: str) -> None:
        """Records a problem if there are any such `layers`."""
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
        """`vllm_refusal` is why vLLM is not among them, with the way out."""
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
