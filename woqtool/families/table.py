"""The model families, one row each. The native engine, the GGUF writer and reader, and the audit all read the rows."""

from dataclasses import replace

from woqtool._native import Activation
from woqtool.base.errors import Unsupported
from woqtool.families import gguf_conversions as convert
from woqtool.families.config_keys import FULL, SLIDING, AllowedValues, Config, lfm2_mlp_width
from woqtool.families.row import SILU, Architecture, Biases, Family, Mixture


def _gpt2_score_scale(config: Config, layer: int, head_size: int) -> float:
    scale = head_size**-0.5 if config["scale_attn_weights"] else 1
    return scale / (layer + 1) if config["scale_attn_by_inverse_layer_idx"] else scale


def _qwen3_is_sparse(config: Config, layer: int) -> bool:
    return layer not in config["mlp_only_layers"] and (layer + 1) % config["decoder_sparse_step"] == 0


def _one_window(config: Config, layer: int) -> int | None:
    return config["sliding_window"]


def _window_by_layer(config: Config, layer: int) -> int | None:
    kind = config["layer_types"][layer]
    if kind not in (FULL, SLIDING):
        raise Unsupported(f"the layer type {kind}")
    return config["sliding_window"] if kind == SLIDING else None


_WINDOW_KEYS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")
_LFM2_WIDTH_KEYS = ("block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of")
_LONGROPE_KEYS = ("short_factor", "long_factor", "factor", "attention_factor", "original_max_position_embeddings")
_ATTENTION_BIAS = Biases("attention_bias", "attention_bias")
_EVERY_BIAS = Biases("attention_bias", "attention_bias", "mlp_bias")
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_EXPERT_KEYS = {"experts": "num_local_experts", "chosen": "num_experts_per_tok"}
_SILU_NO_BIAS: AllowedValues = {**SILU, "attention_bias": (False, None)}
_GELU_NO_BIAS: AllowedValues = {"attention_bias": (False, None), "hidden_activation": ("gelu_pytorch_tanh",)}
_LLAMA_GGUF = Architecture("llama", interleaved_rope=True, has_llama3_rope=True)
_QWEN3_5_GGUF = Architecture(
    "qwen35",
    _SILU_NO_BIAS,
    to_settings=convert.qwen3_5_settings,
    to_config=convert.qwen3_5_config,
    optional=("attention.recurrent_layers",),
    has_mtp=True,
)

LLAMA = Family()
_MISTRAL = LLAMA.derive(window=_one_window, also_known=("sliding_window",))
_QWEN3 = LLAMA.derive(
    biases=_ATTENTION_BIAS,
    head_norms=_HEAD_NORMS,
    window=_window_by_layer,
    also_known=_WINDOW_KEYS,
    gguf=Architecture("qwen3", _SILU_NO_BIAS),
)
_QWEN3_5 = _QWEN3.derive(
    keys={
        "key_heads": "linear_num_key_heads",
        "key_size": "linear_key_head_dim",
        "value_heads": "linear_num_value_heads",
        "value_size": "linear_value_head_dim",
        "taps": "linear_conv_kernel_dim",
    },
    norm_offset=1,
    gated_attention=True,
    fixed={"hidden_act": ("silu",)},
    also_known=("layer_types", "full_attention_interval", "partial_rotary_factor"),
    # For text, all sections of multimodal RoPE get the same position, so it equals plain RoPE.
    rope_extras=("partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    gguf=_QWEN3_5_GGUF,
)
_GEMMA = _QWEN3.derive(
    keys={"activation": "hidden_activation", "window": "sliding_window", "logit_cap": "final_logit_softcapping"},
    mlp_norm="pre_feedforward_layernorm",
    after_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    scales_embedding=True,
)
_GEMMA4 = _GEMMA.derive(
    keys={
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
        own_norms=("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1"),
        is_sparse=lambda config, layer: bool(config.get("enable_moe_block")),
    ),
    norms_values=True,
    output_gain="layer_scalar",
    score_scale=lambda config, layer, head_size: 1,
    fixed={"use_bidirectional_attention": (None, "vision")},
    also_known=("layer_types", "enable_moe_block"),
    rope_extras=("proportional", "partial_rotary_factor"),
    gguf=Architecture(
        "gemma4",
        _GELU_NO_BIAS,
        to_settings=convert.gemma4_settings,
        to_config=convert.gemma4_config,
        applies_window=True,
        fuses_experts=True,
    ),
)

# The rows by `model_type`. A GGUF is read as the first family that has its architecture and reproduces its keys.
FAMILIES = {
    "llama": LLAMA.derive(biases=_EVERY_BIAS, gguf=_LLAMA_GGUF),
    "mistral": _MISTRAL.derive(
        gguf=_LLAMA_GGUF,
        wrapped_gguf={"mistral3": Architecture("mistral3", interleaved_rope=True, other_names=("llama",))},
    ),
    "ministral3": _MISTRAL.derive(
        rope_extras=("mscale", "mscale_all_dim", "llama_4_scaling_beta", "max_position_embeddings"),
        gguf=Architecture("mistral3", interleaved_rope=True),
    ),
    "mixtral": _MISTRAL.derive(keys=_EXPERT_KEYS, mixture=Mixture(), gguf=_LLAMA_GGUF),
    "qwen2": LLAMA.derive(
        biases=Biases(qkv=True),
        window=_window_by_layer,
        also_known=_WINDOW_KEYS,
        gguf=Architecture("qwen2", any_head_size=False),
    ),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3.derive(
        keys=_EXPERT_KEYS | {"expert_width": "moe_intermediate_size", "renormalized": "norm_topk_prob"},
        mixture=Mixture(is_sparse=_qwen3_is_sparse),
        window=_one_window,
        also_known=(*_WINDOW_KEYS[1:], "mlp_only_layers", "decoder_sparse_step"),
        gguf=Architecture(
            "qwen3moe",
            {**_SILU_NO_BIAS, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
        ),
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5.derive(
        keys={
            "experts": "num_experts",
            "chosen": "num_experts_per_tok",
            "expert_width": "moe_intermediate_size",
            "mlp_width": "shared_expert_intermediate_size",
        },
        mixture=Mixture(shared="shared_expert"),
        gguf=replace(
            _QWEN3_5_GGUF,
            name="qwen35moe",
            keys={"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
        ),
    ),
    "gemma3_text": _GEMMA.derive(
        norm_offset=1,
        score_scale=lambda config, layer, head_size: config["query_pre_attn_scalar"] ** -0.5,
        fixed={"use_bidirectional_attention": (False, None), "attn_logit_softcapping": (None,)},
        also_known=("layer_types", "sliding_window_pattern", "query_pre_attn_scalar"),
        gguf=Architecture(
            "gemma3",
            _GELU_NO_BIAS,
            to_settings=convert.gemma3_settings,
            to_config=convert.gemma3_config,
            applies_window=True,
        ),
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi3": _MISTRAL.derive(
        keys={"window": "sliding_window", "original_context": "original_max_position_embeddings"},
        qkv=("self_attn.qkv_proj",),
        up=("mlp.gate_up_proj",),
        also_known=("partial_rotary_factor",),
        rope_extras=("longrope", "partial_rotary_factor", *_LONGROPE_KEYS),
        gguf=Architecture("phi3", to_settings=convert.phi3_settings, any_head_size=False),
    ),
    "granite": LLAMA.derive(
        keys={
            "score_scale": "attention_multiplier",
            "embedding_gain": "embedding_multiplier",
            "branch_gain": "residual_multiplier",
            "logit_divisor": "logits_scaling",
        },
        biases=_EVERY_BIAS,
        score_scale=lambda config, layer, head_size: config["attention_multiplier"],
        gguf=Architecture(
            "granite",
            only={"rope.scaling.finetuned": True},  # llama.cpp switches Granite's RoPE off with this key
            interleaved_rope=True,
        ),
    ),
    "smollm3": LLAMA.derive(
        biases=_EVERY_BIAS,
        window=_window_by_layer,
        has_rope=lambda config, layer: config["no_rope_layers"][layer],
        also_known=(*_WINDOW_KEYS, "no_rope_layers", "no_rope_layer_interval"),
        gguf=Architecture(
            "smollm3",
            _SILU_NO_BIAS,
            lacks=("mlp_bias",),
            to_settings=convert.smollm3_settings,
            to_config=convert.smollm3_config,
            optional=("attention.rope_pattern",),
            interleaved_rope=True,
        ),
    ),
    "olmo2": LLAMA.derive(
        biases=_ATTENTION_BIAS,
        mixer_norm=None,
        mlp_norm=None,
        after_norms=_GEMMA.after_norms,
        head_norms=_HEAD_NORMS,
        norms_span_heads=True,
        gguf=Architecture("olmo2", _SILU_NO_BIAS, any_head_size=False),
    ),
    "gpt_oss": LLAMA.derive(
        keys=_EXPERT_KEYS,
        biases=_ATTENTION_BIAS,
        sinks="self_attn.sinks",
        activation=Activation.CLAMPED_SILU,
        mixture=Mixture(router="mlp.router", has_biases=True, is_interleaved=True),
        window=_window_by_layer,
        fixed={"swiglu_alpha": (1.702, None), "swiglu_limit": (7.0, None)},
        also_known=("layer_types", "sliding_window"),
        gguf=Architecture(
            "gpt-oss",
            {"attention_bias": (True,)},
            keys={"attention.sliding_window": "sliding_window"},
            to_settings=convert.gpt_oss_settings,
            to_config=convert.gpt_oss_config,
            optional=("rope.scaling.yarn_truncate",),
            applies_window=True,
            truncates_yarn=False,
        ),
    ),
    "lfm2": LLAMA.derive(
        keys={"epsilon": "norm_eps", "taps": "conv_L_cache", "convolution_bias": "conv_bias"},
        attention_out="self_attn.out_proj",
        mixer_norm="operator_norm",
        mlp_norm="ffn_norm",
        up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        final_norm="embedding_norm",
        head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        activation=Activation.SILU,
        mlp_width=lfm2_mlp_width,
        also_known=("layer_types", "full_attn_idxs", *_LFM2_WIDTH_KEYS),
        gguf=Architecture(
            "lfm2",
            {"conv_bias": (False,)},
            keys={"shortconv.l_cache": "conv_L_cache"},
            to_settings=convert.lfm2_settings,
            to_config=convert.lfm2_config,
            any_head_size=False,
        ),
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
        biases=Biases(True, True, True),
        centred_norm=True,
        ungated=True,
        positions="wpe",
        transposed=True,
        score_scale=_gpt2_score_scale,
        also_known=("scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
        gguf=Architecture(
            "gpt2",
            {
                "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
                "scale_attn_weights": (True,),
                "scale_attn_by_inverse_layer_idx": (False,),
            },
            keys={"attention.layer_norm_epsilon": "layer_norm_epsilon"},
            to_settings=lambda config: {"feed_forward_length": config["n_inner"] or 4 * config["n_embd"]},
            any_head_size=False,
        ),
    ),
    "opt": Family(
        root="model.decoder",
        attention_out="self_attn.out_proj",
        mixer_norm="self_attn_layer_norm",
        mlp_norm="final_layer_norm",
        up=("fc1",),
        down="fc2",
        final_norm="final_layer_norm",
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
        biases=Biases("enable_bias", "enable_bias", "enable_bias"),
        centred_norm=True,
        ungated=True,
        positions="embed_positions",
        position_offset=2,
    ),
}
