"""A model's tensors and modules without their weights, and which of them woq can quantize. torch is imported where it
is used, so that a LlamaStructure needs none until its `model` is asked for."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from woqtool.base.errors import InputError, first_line
from woqtool.families.decoder import MAX_EXPERTS, interpret
from woqtool.families.specs import AttentionSpec, DecoderConfig, LinearSpec
from woqtool.families.table import FAMILIES
from woqtool.sources.assets import Assets
from woqtool.sources.site import Site
from woqtool.sources.stored import Tensors
from woqtool.storage.checkpoint.format import ROUTERS

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedModel

HEAD = "lm_head"


class Structure:
    """The structure of any model, read from the modules that transformers builds for its config."""

    shapes: dict[str, tuple[int, ...]]  # every tensor in the state dict, in the model's order
    stored_name: dict[str, str]  # maps each tensor to the name that it is stored under, which a tied pair shares
    parameters: list[str]  # the stored names, without those of buffers
    routers: set[str]  # the modules that choose experts
    sites: dict[str, Site]

    def __init__(self, assets: Assets) -> None:
        from torch import nn

        self.assets = assets
        if self.head is None:
            raise InputError(f"{assets.label} has no language-modelling head. Give a causal language model.")

        state = self.model.state_dict(keep_vars=True)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        # A tied tensor is stored once: under the embedding's name, or else under its first name.
        embedding = self.model.get_input_embeddings()
        owners = {id(m.weight): f"{name}.weight" for name, m in self.model.named_modules() if m is embedding}
        self.stored_name = {name: owners.setdefault(id(tensor), name) for name, tensor in state.items()}
        self.parameters = [name for name in owners.values() if isinstance(state[name], nn.Parameter)]

        is_multimodal = assets.text_config is not assets.config
        language_model = self.model.get_decoder() if is_multimodal else self.model
        self._in_language_model = {id(module) for module in language_model.modules()}
        self.routers = {
            name
            for owner, module in self.model.named_modules()
            if isinstance(getattr(module, "experts", None), nn.Module)
            for leaf, child in module.named_children()
            if leaf in ROUTERS
            for name, _ in child.named_modules(prefix=f"{owner}.{leaf}")
        }
        self.sites = {}
        for name, module in self.model.named_modules():
            self.sites |= {site.name: site for site in self._own_site(name, module) + self._experts(name, module)}

    @cached_property
    def model(self) -> "PreTrainedModel":
        return build_skeleton(self.assets)

    @cached_property
    def head(self) -> Any:
        return self.model.get_output_embeddings()

    def sites_of(self, tensor: str) -> list[Site]:
        """Returns the sites that a tensor holds: none, one, or one for each expert of a stack."""
        return self._sites_by_tensor.get(tensor, [])

    def rename(self, stored: Tensors) -> tuple[Tensors, Tensors]:
        """Returns the model's tensors under their loaded names, and the unused ones under their names on disk."""
        from woqtool.sources.renaming import rename_as_loaded

        return rename_as_loaded(self.model, stored)

    def expects_unused(self, key: str) -> bool:
        """Whether the model is known to be saved with a tensor that it doesn't load, as for multi-token prediction."""
        if getattr(self.assets.text_config, "num_nextn_predict_layers", 0):
            return True
        return any(re.search(rule, key) for rule in self.model._keys_to_ignore_on_load_unexpected or ())

    def unquantizable(self) -> dict[str, int]:
        """Returns the size of each matrix of the language model that is no site, position table or router."""
        from torch import nn
        from transformers.pytorch_utils import Conv1D

        return {
            f"{name}.{leaf}": parameter.numel()
            for name, module in self.model.named_modules()
            if id(module) in self._in_language_model and not isinstance(module, nn.Linear | Conv1D | nn.Embedding)
            for leaf, parameter in module.named_parameters(recurse=False)
            if parameter.ndim >= 2 and name not in self.routers and not self.sites_of(f"{name}.{leaf}")
            if not leaf.endswith("_bias")
        }

    @cached_property
    def _sites_by_tensor(self) -> dict[str, list[Site]]:
        sites = defaultdict(list)
        for site in self.sites.values():
            sites[site.weight].append(site)
        return sites

    def _own_site(self, name: str, module: "nn.Module") -> list[Site]:
        """Returns the module as a site, if it is a linear or a token embedding whose weight is stored as its own."""
        from torch import nn
        from transformers.pytorch_utils import Conv1D

        if self.stored_name.get(f"{name}.weight") != f"{name}.weight":
            return []
        if module is self.head:
            return [self._site(name, "head")] if isinstance(module, nn.Linear) else []
        if id(module) not in self._in_language_model:
            return []
        if isinstance(module, nn.Embedding):
            embeds_tokens = module is self.model.get_input_embeddings() or "embed_tokens" in name
            return [self._site(name, "embedding")] if embeds_tokens else []
        is_conv1d = isinstance(module, Conv1D)
        return [self._site(name, "linear", is_conv1d)] if is_conv1d or isinstance(module, nn.Linear) else []

    def _experts(self, name: str, module: "nn.Module") -> list[Site]:
        """Returns a site for each expert of the module's stacks, which are [experts, n, k] unless `is_transposed`."""
        transposed = getattr(module, "is_transposed", None)  # transformers sets this only on modules with stacks.
        if id(module) not in self._in_language_model or not isinstance(transposed, bool):
            return []
        stacks = {leaf: stack.shape for leaf, stack in module.named_parameters(recurse=False) if stack.ndim == 3}
        if sum(shape[0] for shape in stacks.values()) > MAX_EXPERTS * len(stacks):
            raise InputError(f"{self.assets.label} has more than the limit of {MAX_EXPERTS:,} experts in a block.")
        sites = []
        for leaf, (count, *sides) in stacks.items():
            n, k = sides[::-1] if transposed else sides
            sites += [Site(f"{name}.{leaf}.{i}", n, k, "linear", transposed, (), expert=i) for i in range(count)]
        return sites

    def _site(self, name: str, role: str, transposed: bool = False) -> Site:
        weight = f"{name}.weight"
        n, k = self.shapes[weight][::-1] if transposed else self.shapes[weight]
        tied = [other for other, stored in self.stored_name.items() if stored == weight and other != weight]
        return Site(name, n, k, role, transposed, tuple(other.removesuffix(".weight") for other in tied))


class LlamaStructure(Structure):
    """The structure of a model that `has_llama_layout`, derived without torch from its row in families/table.py.
    Raises Unsupported for a config that the row doesn't cover."""

    def __init__(self, assets: Assets) -> None:
        self.assets = assets
        decoder = interpret(assets.resolved_config)
        embedding, head = f"{decoder.embedding.name}.weight", f"{HEAD}.weight"
        shapes = decoder.shapes()
        shapes.setdefault(head, shapes[embedding])
        modules = _modules_in_order(decoder)
        names = [f"{module}.{leaf}" for module in modules for leaf in ("weight", "bias")]
        self.shapes = {name: shapes[name] for name in names if name in shapes}
        self.stored_name = {name: name for name in self.shapes} | {head: head if decoder.head else embedding}
        self.parameters = list(dict.fromkeys(self.stored_name.values()))
        self.routers = set()
        roles = {linear.name: "linear" for linear in decoder.parts(LinearSpec)} | {decoder.embedding.name: "embedding"}
        if decoder.head:
            roles[HEAD] = "head"
        self.sites = {name: self._site(name, roles[name]) for name in modules if name in roles}

    def rename(self, stored: Tensors) -> tuple[Tensors, Tensors]:
        """Keeps the names if the stored tensors are exactly the expected ones. Otherwise transformers renames them."""
        all_fit = all(self.shapes.get(name) == tensor.spec.shape for name, tensor in stored.items())
        return (dict(stored), {}) if all_fit and stored.keys() >= set(self.parameters) else super().rename(stored)

    def unquantizable(self) -> dict[str, int]:
        return {}


def has_llama_layout(config: Mapping[str, Any]) -> bool:
    """Whether the model's layers are all attention with separate Q, K and V, RoPE and a dense MLP. transformers saves
    the tensors of these families under their loaded names, and orders their modules alike."""
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return False
    has_convolutions = "taps" in family.keys
    return len(family.qkv) == 3 and not (family.mixture or family.positions or has_convolutions)


def _modules_in_order(decoder: DecoderConfig) -> list[str]:
    """Returns the names of the modules with weights, in the order of transformers' state dict."""
    parts: list[Any] = [decoder.embedding]
    for layer in decoder.layers:
        attention, mlp = layer.mixer, layer.mlp
        assert isinstance(attention, AttentionSpec) and mlp
        parts += [*attention.inputs, attention.out, attention.query_norm, attention.key_norm, *mlp.up, mlp.down]
        parts += [layer.mixer_norm, layer.after_mixer_norm, layer.mlp_norm, layer.after_mlp_norm]
    parts.append(decoder.final_norm)
    return [part.name for part in parts if part] + [HEAD]


def build_skeleton(assets: Assets) -> "PreTrainedModel":
    """Builds the model on the meta device, so that no config can make it allocate memory."""
    import torch

    try:
        with torch.device("meta"):
            model = assets.model_class._from_config(assets.config, dtype=torch.float32)
            model.tie_weights()
            model.set_experts_implementation("eager")  # The others multiply by a whole stack at once.
    except Exception as error:
        reason = first_line(error)
        raise InputError(f"transformers can't build a model from the config of {assets.label}: {reason}.") from error
    return model.eval().requires_grad_(False)
