"""The fields of a row of the family table: how transformers builds the model, and how llama.cpp differs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from woqtool._native import Activation
from woqtool.families.config_keys import ROPE, AllowedValues, Config

Settings = dict[str, Any]  # a GGUF's keys, without the architecture's name as their prefix
SILU: AllowedValues = {"hidden_act": ("silu", "swish")}
LLAMA_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "activation": "hidden_act",
    "epsilon": "rms_norm_eps",
    "context": "max_position_embeddings",
    "rope": ROPE,
}


@dataclass(frozen=True)
class Architecture:
    """What is particular to llama.cpp's implementation of a family. The rest of a GGUF follows from the Family."""

    name: str
    # llama.cpp supports only these values of these config keys. A GGUF is read back with the first value of each.
    fixed: AllowedValues = field(default_factory=lambda: SILU)
    lacks: tuple[str, ...] = ()  # config keys that the family knows and llama.cpp doesn't
    # The config key to copy for each GGUF key that is particular to this architecture. These follow the usual ones.
    keys: Mapping[str, str] = field(default_factory=dict)
    to_settings: Callable[[Config], Settings] = lambda config: {}  # computes the GGUF keys that are not copies
    to_config: Callable[[Settings, Config], Config] = lambda settings, config: {}  # the inverse of `to_settings`
    optional: tuple[str, ...] = ()  # GGUF keys whose default in llama.cpp is the only value that woq writes
    only: Settings = field(default_factory=dict)  # GGUF keys that are idle elsewhere, and here may have only this value
    applies_window: bool = False  # otherwise the GGUF's context is cut to the sliding window
    interleaved_rope: bool = False  # RoPE pairs neighbouring dimensions, where transformers pairs a head's halves
    has_llama3_rope: bool = False
    truncates_yarn: bool = True  # the value that YaRN's `truncate` must have in the config
    any_head_size: bool = True  # otherwise the heads must add up to the model's width
    fuses_experts: bool = False  # the experts' gate and up projections are one tensor
    has_mtp: bool = False  # llama.cpp runs the model's block for multi-token prediction
    other_names: tuple[str, ...] = ()  # architectures for which llama.cpp computes the same


class Biases(NamedTuple):
    """Whether each kind of linear has a bias. A str is the config key that decides."""

    qkv: str | bool = False
    attention_out: str | bool = False
    mlp: str | bool = False


@dataclass(frozen=True)
class Mixture:
    """A mixture of experts. The names are those of modules within a layer."""

    experts: str = "mlp.experts"
    router: str = "mlp.gate"
    shared: str | None = None  # the expert that every token passes through, as a module within the MLP
    # If the experts are a branch apart from the MLP: the norms of their input, their output and the MLP's output.
    # The router's parent then has a norm and a gain for each expert.
    own_norms: tuple[str, str, str] | None = None
    has_biases: bool = False
    is_interleaved: bool = False  # an expert's gate and up outputs alternate, and its weights are stored [k, n]
    is_sparse: Callable[[Config, int], bool] = lambda config, layer: True  # whether that layer has experts


@dataclass(frozen=True)
class Family:
    """A model family, by how it differs from Llama. Modules are named within `root`, or within one of its layers."""

    root: str = "model"
    layer: str = "layers"  # the list of layers
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one fused module
    attention_out: str = "self_attn.o_proj"
    mixer_norm: str | None = "input_layernorm"  # a mixer is attention, or a delta net or convolution in its place
    mlp_norm: str | None = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # one module if the two are fused, or the MLP is `ungated`
    down: str = "mlp.down_proj"
    final_norm: str = "norm"
    embedding: str = "embed_tokens"
    # The config key of each quantity, by the name under which decoder.py and the GGUF writer look the quantity up.
    keys: Mapping[str, str] = field(default_factory=lambda: LLAMA_KEYS)
    biases: Biases = field(default_factory=Biases)
    centred_norm: bool = False  # LayerNorm instead of RMSNorm
    norm_offset: float = 0  # norms multiply by this offset plus their weight
    after_norms: tuple[str, str] | None = None  # the norms of the mixer's output and of the MLP's
    head_norms: tuple[str, str] | None = None  # the norms of queries and of keys
    norms_span_heads: bool = False  # `head_norms` normalize all heads together
    norms_values: bool = False  # attention's values pass through a norm without a weight
    gated_attention: bool = False  # each head's queries are followed by its output gate
    sinks: str | None = None  # the tensor of attention sinks
    ungated: bool = False
    activation: Activation | None = None  # None if the config names the activation
    scales_embedding: bool = False  # the embedding is multiplied by the square root of the width
    positions: str | None = None  # the table of learned positions. A family without one uses RoPE
    position_offset: int = 0
    transposed: bool = False  # float linears are stored [k, n]
    mixture: Mixture | None = None
    output_gain: str | None = None  # a tensor of one value, which multiplies the layer's output
    fixed: AllowedValues = field(default_factory=dict)  # config keys that may have only these values
    has_rope: Callable[[Config, int], bool] = lambda config, layer: True
    mlp_width: Callable[[Config, int], int] = lambda config, stated: stated
    window: Callable[[Config, int], int | None] = lambda config, layer: None
    score_scale: Callable[[Config, int, int], float] = lambda config, layer, head_size: head_size**-0.5
    # Config keys that the functions above read, or whose only effect is on which tensors the model has.
    also_known: tuple[str, ...] = ()
    rope_extras: tuple[str, ...] = ()  # RoPE types and parameters that it knows, beyond config_keys.ROPE_KEYS
    gguf: Architecture | None = None  # None if woq writes no GGUF of this family
    # llama.cpp gives some families another architecture inside a multimodal wrapper. The key is the wrapper's type.
    wrapped_gguf: Mapping[str, Architecture] = field(default_factory=dict)

    @property
    def known_keys(self) -> set[object]:
        rope_keys = (f"{ROPE}.{key}" for key in self.rope_extras)
        return {*self.keys.values(), *self.biases, *self.fixed, *self.also_known, *rope_keys}

    def derive(self, keys: Mapping[str, str] | None = None, **changes: Any) -> "Family":
        """Returns this row with `keys` added and other fields replaced. GGUF architectures are never inherited."""
        changes = {"gguf": None, "wrapped_gguf": {}} | changes
        return replace(self, keys={**self.keys, **(keys or {})}, **changes)
