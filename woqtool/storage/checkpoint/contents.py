"""What an export needs to know about a checkpoint, written or planned. It takes neither the weights nor torch."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.format import EXPERTS
from woqtool.storage.safetensors import TensorSpec


@dataclass(frozen=True)
class Contents:
    layers: Sequence[fmt.PackedLayer]
    floats: Mapping[str, TensorSpec]  # only the tensors that the model uses
    resolved: Callable[[str], dict[str, Any]]  # gives config.json or tokenizer.json, or {} if there is none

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
        """The names of the blocks' matrices that were left as floats, other than routers."""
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
