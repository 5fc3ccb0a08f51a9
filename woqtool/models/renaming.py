"""From a tensor's name on disk to its name in the loaded model. The only user of transformers' internal tables."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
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
