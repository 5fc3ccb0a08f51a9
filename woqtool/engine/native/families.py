"""The model families of the native engine, each a row of data over one decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from woqtool._native import Activation
from woqtool.engine.config_keys import WINDOW_KEYS, Config, window_by_layer

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


@dataclass(frozen=True)
class Family:
    """A str is a config key, or the name of a module; modules of a layer follow `layer` and its number."""

    root: str
    layer: str
    qkv: tuple[str, ...]
    attention_out: str
    attention_norm: str
    mlp_norm: str
    up: tuple[str, ...]  # two for a gated MLP
    down: str
    final_norm: str
    embedding: str
    keys: Mapping[str, str]  # the config's key for each quantity, where it has one
    biases: tuple[str | bool, ...] = (False, False, False)  # of Q/K/V, of the attention's output, and of the MLP
    centred_norm: bool = False  # LayerNorm, and not RMSNorm
    head_norms: tuple[str, str] | None = None  # of queries and keys
    positions: str | None = None  # a learned table; otherwise RoPE
    position_offset: int = 0
    transposed: bool = False  # float layers are stored as [inputs, outputs]
    window: Callable[[Config, int], int | None] = lambda config, layer: None
    score_scale: Callable[[Config, int, int], float] = lambda config, layer, head_size: head_size**-0.5
    # Keys that the functions above read, or whose effect shows in which tensors there are.
    also_known: tuple[str, ...] = ()

    @property
    def known_keys(self) -> set[object]:
        return {*self.keys.values(), *self.biases, *self.also_known}


def _gpt2_score_scale(config: Config, layer: int, head_size: int) -> float:
    scale = head_size**-0.5 if config["scale_attn_weights"] else 1
    return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


_LLAMA: dict[str, Any] = {
    "root": "model",
    "layer": "layers",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": "mlp.down_proj",
    "final_norm": "norm",
    "embedding": "embed_tokens",
    "keys": {
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_size": "head_dim",
        "mlp_width": "intermediate_size",
        "activation": "hidden_act",
        "epsilon": "rms_norm_eps",
        "context": "max_position_embeddings",
        "rope": "rope_parameters",
    },
}

FAMILIES = {
    "llama": Family(**_LLAMA, biases=("attention_bias", "attention_bias", "mlp_bias")),
    "mistral": Family(**_LLAMA, window=lambda config, _: config["sliding_window"], also_known=("sliding_window",)),
    "qwen2": Family(**_LLAMA, biases=(True, False, False), window=window_by_layer, also_known=WINDOW_KEYS),
    "qwen3": Family(
        **_LLAMA,
        biases=("attention_bias", "attention_bias", False),
        head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        window=window_by_layer,
        also_known=WINDOW_KEYS,
    ),
    "gpt2": Family(
        root="transformer",
        layer="h",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        attention_norm="ln_1",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        final_norm="ln_f",
        embedding="wte",
        keys={
            "width": "n_embd",
            "layers": "n_layer",
            "heads": "n_head",
            "mlp_width": "n_inner",
            "activation": "activation_function",
            "epsilon": "layer_norm_epsilon",
            "context": "n_positions",
        },
        biases=(True, True, True),
        centred_norm=True,
        positions="wpe",
        transposed=True,
        score_scale=_gpt2_score_scale,
        also_known=("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    ),
    "opt": Family(
        root="model.decoder",
        layer="layers",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_out="self_attn.out_proj",
        attention_norm="self_attn_layer_norm",
        mlp_norm="final_layer_norm",
        up=("fc1",),
        down="fc2",
        final_norm="final_layer_norm",
        embedding="embed_tokens",
        keys={
            "width": "hidden_size",
            "layers": "num_hidden_layers",
            "heads": "num_attention_heads",
            "mlp_width": "ffn_dim",
            "activation": "activation_function",
            "context": "max_position_embeddings",
            "embedding_width": "word_embed_proj_dim",
            "norm_first": "do_layer_norm_before",
            "no_final_norm": "_remove_final_layer_norm",
            "norm_weights": "layer_norm_elementwise_affine",
        },
        biases=("enable_bias",) * 3,
        centred_norm=True,
        positions="embed_positions",
        position_offset=2,
    ),
}
