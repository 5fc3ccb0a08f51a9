"""The model families of the native engine, each a row of data over one decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from woqtool._native import Activation
from woqtool.families.config_keys import (
    LFM2_WIDTH_KEYS,
    LONGROPE_KEYS,
    WINDOW_KEYS,
    Config,
    lfm2_mlp_width,
    rope_keys,
    window_by_layer,
)

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
}


@dataclass(frozen=True)
class Mixture:
    """Modules of a layer."""

    experts: str = "mlp.experts"
    router: str = "mlp.gate"
    shared: str | None = None  # within the MLP: an expert that every token takes
    # If the experts are a branch apart from the MLP: the norms of their input, their output and the MLP's output.
    # The router's parent then has a norm and a gain for each expert.
    own_norms: tuple[str, str, str] | None = None
    has_biases: bool = False
    is_interleaved: bool = False  # an expert's gate and up alternate row by row
    is_sparse: Callable[[Config, int], bool] = lambda config, layer: True


@dataclass(frozen=True)
class Family:
    """A str is a config key, or the name of a module; modules of a layer follow `layer` and its number."""

    root: str
    layer: str
    qkv: tuple[str, ...]
    attention_out: str
    mixer_norm: str | None
    mlp_norm: str | None
    up: tuple[str, ...]  # a gate and what it gates, in one module or two, unless it is `ungated`
    down: str
    final_norm: str
    embedding: str
    keys: Mapping[str, str]  # the config's key for each quantity, where it has one
    biases: tuple[str | bool, ...] = (False, False, False)  # of Q/K/V, of the attention's output, and of the MLP
    centred_norm: bool = False  # LayerNorm, and not RMSNorm
    norm_offset: float = 0  # is added to a norm's weight
    after_norms: tuple[str, str] | None = None  # on the output of each branch
    head_norms: tuple[str, str] | None = None  # of queries and keys
    norms_span_heads: bool = False
    norms_values: bool = False
    gated_attention: bool = False  # each head's queries are followed by its gate
    sinks: str | None = None
    ungated: bool = False
    activation: Activation | None = None  # where the config doesn't say
    scales_embedding: bool = False  # by the root of the width
    positions: str | None = None  # a learned table; otherwise RoPE
    position_offset: int = 0
    transposed: bool = False  # float layers are stored as [inputs, outputs]
    mixture: Mixture | None = None
    output_gain: str | None = None  # a tensor of one value
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # keys that may have only these values
    has_rope: Callable[[Config, int], bool] = lambda config, layer: True
    mlp_width: Callable[[Config, int], int] = lambda config, stated: stated
    window: Callable[[Config, int], int | None] = lambda config, layer: None
    score_scale: Callable[[Config, int, int], float] = lambda config, layer, head_size: head_size**-0.5
    # Keys that the functions above read, or whose effect shows in which tensors there are.
    also_known: tuple[str, ...] = ()

    @property
    def known_keys(self) -> set[object]:
        return {*self.keys.values(), *self.biases, *self.fixed, *self.also_known}


def _gpt2_score_scale(config: Config, layer: int, head_size: int) -> float:
    scale = head_size**-0.5 if config["scale_attn_weights"] else 1
    return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


def _qwen3_is_sparse(config: Config, layer: int) -> bool:
    return layer not in config["mlp_only_layers"] and (layer + 1) % config["decoder_sparse_step"] == 0


def _one_window(config: Config, layer: int) -> int | None:
    return config["sliding_window"]


_LLAMA: dict[str, Any] = {
    "root": "model",
    "layer": "layers",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": "self_attn.o_proj",
    "mixer_norm": "input_layernorm",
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


def _like(row: Mapping[str, Any], keys: Mapping[str, str] | None = None, **changes: Any) -> dict[str, Any]:
    return {**row, "keys": {**row["keys"], **(keys or {})}, **changes}


_ATTENTION_BIAS = ("attention_bias", "attention_bias", False)
_EVERY_BIAS = ("attention_bias", "attention_bias", "mlp_bias")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_EXPERT_KEYS = {"experts": "num_local_experts", "chosen": "num_experts_per_tok"}
_MISTRAL = _like(_LLAMA, window=_one_window, also_known=("sliding_window",))
_QWEN3 = _like(_LLAMA, biases=_ATTENTION_BIAS, head_norms=_HEAD_NORMS, window=window_by_layer, also_known=WINDOW_KEYS)
_QWEN3_5 = _like(
    _QWEN3,
    {
        "key_heads": "linear_num_key_heads",
        "key_size": "linear_key_head_dim",
        "value_heads": "linear_num_value_heads",
        "value_size": "linear_value_head_dim",
        "taps": "linear_conv_kernel_dim",
    },
    norm_offset=1,
    gated_attention=True,
    fixed={"hidden_act": ("silu",)},
    # For text, the sections of multimodal RoPE all have the same position.
    also_known=(
        *("layer_types", "full_attention_interval", "partial_rotary_factor"),
        *rope_keys("partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    ),
)
_GEMMA = _like(
    _QWEN3,
    {"activation": "hidden_activation", "logit_cap": "final_logit_softcapping"},
    mlp_norm="pre_feedforward_layernorm",
    after_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    scales_embedding=True,
)

_GEMMA4 = Family(
    **_like(
        _GEMMA,
        {
            "layer_embedding_width": "hidden_size_per_layer_input",
            "layer_vocabulary": "vocab_size_per_layer_input",
            "shared_layers": "num_kv_shared_layers",
            "doubles_shared_mlp": "use_double_wide_mlp",
            "keys_are_values": "attention_k_eq_v",
            "by_layer": "per_layer_config",
            "experts": "num_experts",
            "chosen": "top_k_experts",
            "expert_width": "moe_intermediate_size",
        },
        mixture=Mixture(
            "experts",
            "router.proj",
            own_norms=(
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
            ),
            is_sparse=lambda config, layer: bool(config.get("enable_moe_block")),
        ),
        norms_values=True,
        output_gain="layer_scalar",
        score_scale=lambda config, layer, head_size: 1,
        fixed={"use_bidirectional_attention": (None, "vision")},
        also_known=(
            *("layer_types", "sliding_window", "enable_moe_block"),
            *rope_keys("proportional", "partial_rotary_factor"),
        ),
    )
)
FAMILIES = {
    "llama": Family(**_LLAMA, biases=_EVERY_BIAS),
    "mistral": Family(**_MISTRAL),
    "ministral3": Family(
        **_like(
            _MISTRAL,
            also_known=(
                "sliding_window",
                *rope_keys("mscale", "mscale_all_dim", "llama_4_scaling_beta", "max_position_embeddings"),
            ),
        )
    ),
    "mixtral": Family(**_like(_MISTRAL, _EXPERT_KEYS, mixture=Mixture())),
    "qwen2": Family(**_LLAMA, biases=(True, False, False), window=window_by_layer, also_known=WINDOW_KEYS),
    "qwen3": Family(**_QWEN3),
    "qwen3_moe": Family(
        **_like(
            _QWEN3,
            _EXPERT_KEYS | {"expert_width": "moe_intermediate_size", "renormalized": "norm_topk_prob"},
            mixture=Mixture(is_sparse=_qwen3_is_sparse),
            window=_one_window,
            also_known=(*WINDOW_KEYS[1:], "mlp_only_layers", "decoder_sparse_step"),
        )
    ),
    "qwen3_5_text": Family(**_QWEN3_5),
    "qwen3_5_moe_text": Family(
        **_like(
            _QWEN3_5,
            _EXPERT_KEYS
            | {
                "experts": "num_experts",
                "expert_width": "moe_intermediate_size",
                "mlp_width": "shared_expert_intermediate_size",
            },
            mixture=Mixture(shared="shared_expert"),
        )
    ),
    "gemma3_text": Family(
        **_like(
            _GEMMA,
            norm_offset=1,
            score_scale=lambda config, layer, head_size: config["query_pre_attn_scalar"] ** -0.5,
            fixed={"use_bidirectional_attention": (None, False), "attn_logit_softcapping": (None,)},
            also_known=("layer_types", "sliding_window", "sliding_window_pattern", "query_pre_attn_scalar"),
        )
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi3": Family(
        **_like(
            _MISTRAL,
            qkv=("self_attn.qkv_proj",),
            up=("mlp.gate_up_proj",),
            also_known=(
                *("sliding_window", "original_max_position_embeddings", "partial_rotary_factor"),
                *rope_keys("longrope", "partial_rotary_factor", *LONGROPE_KEYS),
            ),
        )
    ),
    "granite": Family(
        **_like(
            _LLAMA,
            {
                "embedding_gain": "embedding_multiplier",
                "branch_gain": "residual_multiplier",
                "logit_divisor": "logits_scaling",
            },
            biases=_EVERY_BIAS,
            score_scale=lambda config, layer, head_size: config["attention_multiplier"],
            also_known=("attention_multiplier",),
        )
    ),
    "smollm3": Family(
        **_LLAMA,
        biases=_EVERY_BIAS,
        window=window_by_layer,
        has_rope=lambda config, layer: config["no_rope_layers"][layer],
        also_known=(*WINDOW_KEYS, "no_rope_layers", "no_rope_layer_interval"),
    ),
    "olmo2": Family(
        **_like(
            _LLAMA,
            biases=_ATTENTION_BIAS,
            mixer_norm=None,
            mlp_norm=None,
            after_norms=_GEMMA["after_norms"],
            head_norms=_HEAD_NORMS,
            norms_span_heads=True,
        )
    ),
    "gpt_oss": Family(
        **_like(
            _LLAMA,
            _EXPERT_KEYS,
            biases=_ATTENTION_BIAS,
            sinks="self_attn.sinks",
            activation=Activation.CLAMPED_SILU,
            mixture=Mixture(router="mlp.router", has_biases=True, is_interleaved=True),
            window=window_by_layer,
            fixed={"swiglu_alpha": (None, 1.702), "swiglu_limit": (None, 7.0)},
            also_known=("layer_types", "sliding_window"),
        )
    ),
    "lfm2": Family(
        **_like(
            _LLAMA,
            {"epsilon": "norm_eps", "taps": "conv_L_cache", "convolution_bias": "conv_bias"},
            attention_out="self_attn.out_proj",
            mixer_norm="operator_norm",
            mlp_norm="ffn_norm",
            up=("feed_forward.w1", "feed_forward.w3"),
            down="feed_forward.w2",
            final_norm="embedding_norm",
            head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
            activation=Activation.SILU,
            mlp_width=lfm2_mlp_width,
            also_known=("layer_types", "full_attn_idxs", *LFM2_WIDTH_KEYS),
        )
    ),
    "gpt2": Family(
        root="transformer",
        layer="h",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mixer_norm="ln_1",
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
        ungated=True,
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
        mixer_norm="self_attn_layer_norm",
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
        ungated=True,
        positions="embed_positions",
        position_offset=2,
    ),
}
