"""Finds the idle keys of a config, which are those that don't change what transformers computes.

Published configs carry keys that transformers never reads, and others at the value that has no effect. The native
engine refuses any key that it doesn't know. So the model is built and run on the meta device, with and without such a
key, and the key is idle if torch is asked for the same operations both times.
"""

import copy
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from woqtool.families.config_keys import WRAPPERS, KeyPath, unknown_keys
from woqtool.families.table import FAMILIES

TOKENS = 3
MOST_TRIALS = 8


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype) if x.is_meta else x.tolist(), (args, kwargs))
        self.operations.append(f"{func} {inputs}")
        return func(*args, **kwargs or {})


def without_idle_keys(config: dict[str, Any], config_class: Any, model_class: Any) -> dict[str, Any]:
    """Returns the config without the unknown keys that prove idle. `config` must have every default written out."""
    if config["model_type"] in WRAPPERS and (inner := config["text_config"])["model_type"] in FAMILIES:
        inner_class = transformers.CONFIG_MAPPING[inner["model_type"]]
        alone = without_idle_keys(inner, inner_class, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[inner_class])
        return config | {"text_config": alone}
    family = FAMILIES.get(config["model_type"])
    if family is None or not (unknown := unknown_keys(config, family.known_keys)):
        return config
    original = _operations(config, config_class, model_class)

    def changes_nothing(paths: Sequence[KeyPath]) -> bool:
        return _operations(_without(config, paths), config_class, model_class) == original

    if original is not None and changes_nothing(unknown):
        return _without(config, unknown)
    # One key that matters forces the torch engine. The idle keys before it are dropped, so that the notice names it.
    idle = 0
    while idle + 1 < min(len(unknown), MOST_TRIALS) and changes_nothing(unknown[: idle + 1]):
        idle += 1
    return _without(config, unknown[:idle])


def _without(config: dict[str, Any], paths: Sequence[KeyPath]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for *owners, key in paths:
        del reduce(getitem, owners, config)[key]
    return config


def _operations(config: dict[str, Any], config_class: Any, model_class: Any) -> list[str] | None:
    """Returns the torch operations of one forward pass, or None if the model can't run without real values."""
    try:
        with torch.no_grad(), _Recorder() as recorder:
            with torch.device("meta"):
                settings = config_class.from_dict(copy.deepcopy(config))
                model = model_class._from_config(settings, attn_implementation="eager").eval()
                model.set_experts_implementation("batched_mm")  # the plain loop needs the router's values
            ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
            # Meta tensors have no values to read. Most models read the positions' values unless they are given a mask,
            # and recurrent ones read the mask's values if they are.
            is_recurrent = {"linear_attention", "conv"} & {*(config.get("layer_types") or ())}
            mask = None if is_recurrent else torch.ones_like(ids)
            model(input_ids=ids, attention_mask=mask, use_cache=True)  # only the KV cache reads some windows
    except Exception:
        return None
    return recorder.operations
