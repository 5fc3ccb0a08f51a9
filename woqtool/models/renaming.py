"""From a tensor's name on disk to its name in the loaded model. The only user of transformers' internal tables."""

import copy
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass
class Conversion:
    """Tensors that transformers splits, joins or transposes as it loads them."""

    converter: Any
    first_target: str
    inputs: list[tuple[str, str]] = field(default_factory=list)  # the name on disk, and the pattern that it matched

    @property
    def targets(self) -> list[str]:
        patterns = self.converter.target_patterns
        return [self.first_target.replace(patterns[0], pattern) for pattern in patterns]

    def of_expert(self, expert: int) -> "Conversion":
        """Where it stacks experts that are stored apart: the same for one of them. Otherwise it has no inputs."""
        return replace(self, inputs=[pair for pair in self.inputs if f".experts.{expert}." in pair[0]])

    def expert_keys(self, expert: int) -> list[str]:
        """In the order in which their rows are joined."""
        patterns = self.converter.source_patterns
        return [key for key, pattern in sorted(self.of_expert(expert).inputs, key=lambda pair: patterns.index(pair[1]))]

    def run(self, model: Any, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.inputs:
            converter.add_tensor(self.first_target, key, pattern, partial(read, key))
        converted = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def resolve_names(model: Any, keys: Iterable[str]) -> tuple[dict[str, str | Conversion], list[str]]:
    """Where each of the model's tensors comes from, and the keys that the model has no use for."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()

    origins: dict[str, str | Conversion] = {}
    unused = []
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            unused.append(key)
        elif pattern is None:
            origins[name] = key
        else:
            conversion = origins.get(name)
            if not isinstance(conversion, Conversion):
                conversion = Conversion(by_pattern[pattern], name)
                origins.update(dict.fromkeys(conversion.targets, conversion))
            conversion.inputs.append((key, pattern))
    return origins, unused


class DiskNames:
    """The other way: the names that `save_pretrained` would write, which other runtimes expect."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._state = model.state_dict()
        self._renamed: dict[str, str] = {}

    def renamed(self, name: str) -> str:
        """A tensor that would be split or joined keeps its loaded name, which transformers also accepts."""
        if name not in self._renamed:
            self._renamed[name] = name
            with suppress(Exception):  # it is one of several that are joined
                ((key, saved),) = revert_weight_conversion(self._model, {name: self._state[name]}).items()
                self._renamed[name] = key if saved is self._state[name] else name
        return self._renamed[name]

    def experts(self, name: str) -> list[tuple[str, int, slice]]:
        """For a stack that is saved expert by expert: each tensor's name, its expert and its rows. Otherwise none."""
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
