"""A model's modules without their weights, and which of them woq can quantize."""

from collections import defaultdict

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from woqtool.base.errors import InputError, first_line
from woqtool.sources.assets import Assets
from woqtool.sources.site import Site
from woqtool.storage.checkpoint.format import ROUTERS

MAX_EXPERTS = 4096


class Structure:
    def __init__(self, assets: Assets) -> None:
        self.assets = assets
        self.model = build_skeleton(assets)
        self.head = self.model.get_output_embeddings()
        if self.head is None:
            raise InputError(f"{assets.label} has no language-modelling head. Give a causal language model.")

        state = self.model.state_dict(keep_vars=True)
        self.shapes: dict[str, tuple[int, ...]] = {name: tuple(tensor.shape) for name, tensor in state.items()}
        # A tied tensor is stored once, under its first name, or the embedding's.
        embedding = self.model.get_input_embeddings()
        owners = {id(m.weight): f"{name}.weight" for name, m in self.model.named_modules() if m is embedding}
        self.stored_name: dict[str, str] = {name: owners.setdefault(id(t), name) for name, t in state.items()}
        self.parameters = [name for name in owners.values() if isinstance(state[name], nn.Parameter)]

        wrapper = assets.text_config is not assets.config
        language_model = self.model.get_decoder() if wrapper else self.model
        self._in_language_model = {id(module) for module in language_model.modules()}
        self.routers = {
            name
            for owner, module in self.model.named_modules()
            if isinstance(getattr(module, "experts", None), nn.Module)
            for leaf, child in module.named_children()
            if leaf in ROUTERS
            for name, _ in child.named_modules(prefix=f"{owner}.{leaf}")
        }
        self.sites: dict[str, Site] = {}
        for name, module in self.model.named_modules():
            role = self._role(name, module, embedding)
            if role and self.stored_name.get(f"{name}.weight") == f"{name}.weight":
                self.sites[name] = self._site(name, module, role)
            self.sites |= {site.name: site for site in self._experts(name, module)}
        self._by_weight: dict[str, list[Site]] = defaultdict(list)
        for site in self.sites.values():
            self._by_weight[site.weight].append(site)

    def sites_of(self, tensor: str) -> list[Site]:
        return self._by_weight.get(tensor, [])

    def unquantizable(self) -> dict[str, int]:
        """The sizes of the language model's other matrices, position tables and routers apart."""
        return {
            f"{name}.{leaf}": parameter.numel()
            for name, module in self.model.named_modules()
            if id(module) in self._in_language_model and not isinstance(module, nn.Linear | Conv1D | nn.Embedding)
            for leaf, parameter in module.named_parameters(recurse=False)
            if parameter.ndim >= 2 and name not in self.routers and not self.sites_of(f"{name}.{leaf}")
            if not leaf.endswith("_bias")
        }

    def _role(self, name: str, module: nn.Module, embedding: nn.Module) -> str | None:
        if module is self.head:
            return "head" if isinstance(module, nn.Linear) else None
        if id(module) not in self._in_language_model:
            return None
        if isinstance(module, nn.Embedding):
            return "embedding" if module is embedding or "embed_tokens" in name else None
        return "linear" if isinstance(module, nn.Linear | Conv1D) else None

    def _experts(self, name: str, module: nn.Module) -> list[Site]:
        """transformers marks its modules of stacked experts with their layout: [experts, n, k] or its transpose."""
        transposed = getattr(module, "is_transposed", None)
        if id(module) not in self._in_language_model or not isinstance(transposed, bool):
            return []
        stacks = {leaf: stack.shape for leaf, stack in module.named_parameters(recurse=False) if stack.ndim == 3}
        if sum(shape[0] for shape in stacks.values()) > MAX_EXPERTS * len(stacks):
            raise InputError(f"{self.assets.label} has more than the limit of {MAX_EXPERTS:,} experts in a block.")
        return [
            Site(f"{name}.{leaf}.{expert}", n, k, "linear", transposed, (), expert)
            for leaf, (count, *sides) in stacks.items()
            for n, k in [sides[::-1] if transposed else sides]
            for expert in range(count)
        ]

    def _site(self, name: str, module: nn.Module, role: str) -> Site:
        weight = f"{name}.weight"
        transposed = isinstance(module, Conv1D)
        n, k = self.shapes[weight][:: -1 if transposed else 1]
        tied = [other for other, stored in self.stored_name.items() if stored == weight and other != weight]
        return Site(name, n, k, role, transposed, tuple(other.removesuffix(".weight") for other in tied))


def build_skeleton(assets: Assets) -> PreTrainedModel:
    """On the meta device, so that no config can make it allocate."""
    try:
        with torch.device("meta"):
            model = assets.model_class._from_config(assets.config, dtype=torch.float32)
            model.tie_weights()
            model.set_experts_implementation("eager")  # the others multiply by a whole stack at once
    except Exception as error:
        raise InputError(
            f"transformers can't build a model from the config of {assets.label}: {first_line(error)}."
        ) from error
    return model.eval().requires_grad_(False)
