"""Maps tensors' names on disk to those in the loaded model. Only this file uses transformers' conversion tables."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from woqtool.sources.stored import LazyTensor
from woqtool.sources.tensors import to_numpy, to_torch
from woqtool.storage.safetensors import TensorSpec


@dataclass
class Conversion:
    """Tensors that transformers splits, joins or transposes as it loads them."""

    model: Any
    converter: Any
    first_target: str
    inputs: dict[str, tuple[str, LazyTensor]] = field(default_factory=dict)  # name on disk: (pattern, tensor)

    @property
    def targets(self) -> list[str]:
        patterns = self.converter.target_patterns
        return [self.first_target.replace(patterns[0], pattern) for pattern in patterns]

    def run(self) -> dict[str, torch.Tensor]:
        def read(tensor: LazyTensor) -> torch.Tensor:
            return to_torch(tensor.read())

        converter = copy.deepcopy(self.converter)
        for key, (pattern, tensor) in self.inputs.items():
            converter.add_tensor(self.first_target, key, pattern, partial(read, tensor))
        converted = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


@dataclass(frozen=True, eq=False)
class ConvertedTensor:
    conversion: Conversion
    name: str
    shape: tuple[int, ...]
    streams = False

    @property
    def parts(self) -> list[LazyTensor]:
        """The stored tensors that this one is made of, in the order in which they are joined."""
        patterns = self.conversion.converter.source_patterns
        inputs = sorted(self.conversion.inputs.values(), key=lambda pair: patterns.index(pair[0]))
        return [tensor for _, tensor in inputs]

    @property
    def spec(self) -> TensorSpec:
        _, first = next(iter(self.conversion.inputs.values()))
        return TensorSpec(first.spec.dtype, self.shape)

    def read(self, rows: slice | None = None) -> NDArray[Any]:
        return to_numpy(self.conversion.run()[self.name])[rows or ...]

    def of_expert(self, expert: int) -> "ConvertedTensor | None":
        """Returns a stack of one expert alone, or None unless the experts are stored as separate tensors."""
        inputs = {key: pair for key, pair in self.conversion.inputs.items() if f".experts.{expert}." in key}
        alone = replace(self.conversion, inputs=inputs)
        return ConvertedTensor(alone, self.name, (1, *self.shape[1:])) if inputs else None


def rename_as_loaded(
    model: Any, stored: Mapping[str, LazyTensor]
) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
    """Returns the model's tensors under their loaded names, and the unused ones under their names on disk."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()

    loaded: dict[str, LazyTensor] = {}
    unused: dict[str, LazyTensor] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            unused[key] = stored[key]
        elif pattern is None:
            loaded[name] = stored[key]
        else:
            conversion = conversions.setdefault(name, Conversion(model, by_pattern[pattern], name))
            conversion.inputs[key] = (pattern, stored[key])
    for conversion in conversions.values():
        names = [name for name in conversion.targets if name in state]
        loaded |= {name: ConvertedTensor(conversion, name, tuple(state[name].shape)) for name in names}
    return loaded, unused


class DiskNames:
    """Maps loaded names to those that `save_pretrained` would write, which other runtimes expect."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._state = model.state_dict()
        self._renamed: dict[str, str] = {}

    def renamed(self, name: str) -> str:
        """Returns a tensor's name on disk. One that would be split or joined keeps its loaded name, which transformers
        also accepts."""
        if name not in self._renamed:
            self._renamed[name] = name
            with suppress(Exception):  # This fails for a tensor that is split or joined.
                ((key, saved),) = revert_weight_conversion(self._model, {name: self._state[name]}).items()
                self._renamed[name] = key if saved is self._state[name] else name
        return self._renamed[name]

    def experts(self, name: str) -> list[tuple[str, int, slice]]:
        """Returns the name, expert and rows of each tensor that a stack is saved as, or [] if it is saved whole."""
        count, n, _ = self._state[name].shape
        saved = revert_weight_conversion(self._model, {name: torch.arange(count * n).view(count, n, 1).repeat(1, 1, 2)})
        parts = []
        for key, numbers in saved.items():
            expert, first = divmod(int(numbers.flatten()[0]), n)
            in_order = torch.arange(len(numbers))[:, None].expand(-1, 2) + expert * n + first
            if not re.search(rf"\.{expert}\.", key) or not torch.equal(numbers, in_order):
                return []
            parts.append((key, expert, slice(first, first + len(numbers))))
        return sorted(parts, key=lambda part: part[1])
