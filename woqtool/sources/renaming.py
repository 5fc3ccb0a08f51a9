"""Maps tensors' names on disk to those in the loaded model. Only this file uses transformers' conversion tables."""

import copy
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from woqtool.sources.stored import LazyTensor, Tensors
from woqtool.sources.tensors import to_numpy, to_torch
from woqtool.storage.safetensors import TensorSpec


@dataclass(frozen=True, eq=False)
class ConvertedTensor:
    """A tensor that transformers makes as it loads the model, by splitting, joining or transposing stored ones."""

    model: Any
    converter: Any
    first_target: str  # the name of the first tensor that the converter makes
    inputs: dict[str, tuple[str, LazyTensor]]  # name on disk: (the converter's pattern for it, the tensor)
    name: str
    shape: tuple[int, ...]
    streams = False

    @property
    def parts(self) -> list[LazyTensor]:
        """The stored tensors that this one is made of, in the order in which they are joined."""
        inputs = sorted(self.inputs.values(), key=lambda pair: self.converter.source_patterns.index(pair[0]))
        return [tensor for _, tensor in inputs]

    @property
    def spec(self) -> TensorSpec:
        _, first = next(iter(self.inputs.values()))
        return TensorSpec(first.spec.dtype, self.shape)

    def read(self, rows: slice | None = None) -> NDArray[Any]:
        converter = copy.deepcopy(self.converter)
        for key, (pattern, tensor) in self.inputs.items():
            converter.add_tensor(self.first_target, key, pattern, lambda tensor=tensor: to_torch(tensor.read()))
        values = converter.convert(self.first_target, model=self.model, config=self.model.config)[self.name]
        return to_numpy(values[0] if isinstance(values, list) else values)[rows or ...]

    def of_expert(self, expert: int) -> "ConvertedTensor | None":
        """Returns a stack of one expert alone, or None unless the experts are stored as separate tensors."""
        inputs = {key: pair for key, pair in self.inputs.items() if f".experts.{expert}." in key}
        return replace(self, inputs=inputs, shape=(1, *self.shape[1:])) if inputs else None


def rename_as_loaded(model: Any, stored: Tensors) -> tuple[Tensors, Tensors]:
    """Returns the model's tensors under their loaded names, and the unused ones under their names on disk."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()

    loaded: dict[str, LazyTensor] = {}
    unused: dict[str, LazyTensor] = {}
    conversions: dict[str, tuple[Any, dict[str, tuple[str, LazyTensor]]]] = {}  # first target: (converter, inputs)
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            unused[key] = stored[key]
        elif pattern is None:
            loaded[name] = stored[key]
        else:
            _, inputs = conversions.setdefault(name, (by_pattern[pattern], {}))
            inputs[key] = (pattern, stored[key])
    for first, (converter, inputs) in conversions.items():
        for target in converter.target_patterns:
            if (name := first.replace(converter.target_patterns[0], target)) in state:
                loaded[name] = ConvertedTensor(model, converter, first, inputs, name, tuple(state[name].shape))
    return loaded, unused


class DiskNames:
    """Maps loaded names to those that `save_pretrained` would write, which other runtimes expect."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._state = model.state_dict()

    def renamed(self, name: str) -> str:
        """Returns a tensor's name on disk. One that would be split or joined keeps its loaded name, which transformers
        also accepts."""
        with suppress(Exception):  # This fails for a tensor that is split or joined.
            ((key, saved),) = loading.revert_weight_conversion(self._model, {name: self._state[name]}).items()
            return key if saved is self._state[name] else name
        return name

    def experts(self, name: str) -> list[tuple[str, int, slice]]:
        """Returns the name, expert and rows of each tensor that a stack is saved as, or [] if it is saved whole."""
        count, n, _ = self._state[name].shape
        numbered_rows = torch.arange(count * n).view(count, n, 1).repeat(1, 1, 2)
        parts = []
        for key, numbers in loading.revert_weight_conversion(self._model, {name: numbered_rows}).items():
            expert, first = divmod(int(numbers.flatten()[0]), n)
            in_order = torch.arange(len(numbers))[:, None].expand(-1, 2) + expert * n + first
            if not re.search(rf"\.{expert}\.", key) or not torch.equal(numbers, in_order):
                return []
            parts.append((key, expert, slice(first, first + len(numbers))))
        return sorted(parts, key=lambda part: part[1])
