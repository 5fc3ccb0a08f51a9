"""A tiny random model of each family, with norms, biases and gains that are not at their defaults."""

import copy

import torch
import transformers

from tests import tiny

WINDOW = {"sliding_window": 37}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
FACTORS = {"short_factor": [1 + i / 20 for i in range(9)], "long_factor": [1.5 + i for i in range(9)]}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 80}
# llama.cpp rounds the ends of YaRN's ramp, which gpt-oss doesn't. With the published values, that matters little.
PUBLISHED_YARN = {"rope_theta": 150_000.0, "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
PUBLISHED_GPT_OSS = {"head_dim": 64, "rope_parameters": YARN | PUBLISHED_YARN}
GEMMA3 = WINDOW | {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
QWEN3_5 = {
    "head_dim": 32,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
MINISTRAL = {
    "head_dim": 32,
    "rope_parameters": YARN
    | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3, "beta_fast": 32.0, "beta_slow": 1.0},
}
GEMMA4 = WINDOW | {
    "head_dim": 32,
    "global_head_dim": 64,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "final_logit_softcapping": 3.0,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
MODELS = {
    "gemma 3": ("gemma3_text", GEMMA3 | {"final_logit_softcapping": 3.0}),
    "phi-3": ("phi3", {"original_max_position_embeddings": 320, "sliding_window": 2047}),
    "phi-4-mini": (
        "phi3",
        {
            "original_max_position_embeddings": 200,
            "rope_parameters": FACTORS | {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75},
            "tie_word_embeddings": True,
        },
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 0.5},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "olmo 2": ("olmo2", {}),
    "ministral 3": ("ministral3", MINISTRAL),
    "mistral 3, wrapped": (
        "mistral",
        {"sliding_window": None},
        "mistral3",
        TOWER | {"model_type": "pixtral", "head_dim": 16},
    ),
    "gemma 3, wrapped": ("gemma3_text", GEMMA3, "gemma3", TOWER),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 10, "norm_topk_prob": True, "head_dim": 32}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gpt-oss": (
        "gpt_oss",
        WINDOW
        | {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "head_dim": 32,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}),
    "qwen3.5, wrapped": (
        "qwen3_5_text",
        QWEN3_5,
        "qwen3_5",
        {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 96,
            "num_position_embeddings": 4,
        },
    ),
    "gemma 4": ("gemma4_text", GEMMA4),
    "gemma 4, experts": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"num_kv_shared_layers": 0, "num_hidden_layers": 2, "layer_types": GEMMA4["layer_types"][:2]},
    ),
    "gemma 4, unified": (
        "gemma4_unified_text",
        {key: value for key, value in GEMMA4.items() if not key.endswith("per_layer_input")}
        | {"num_kv_shared_layers": 0, "num_hidden_layers": 2, "layer_types": GEMMA4["layer_types"][:2]}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "pad_token_id": 0},
        "gemma4_unified",
        {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 4, "output_proj_dims": 32},
    ),
    "lfm2": ("lfm2", {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 32}),
}
# Settings that transformers has, and that llama.cpp hasn't.
NATIVE_ONLY = {
    "gemma 3, another scale": ("gemma3_text", GEMMA3 | {"query_pre_attn_scalar": 11}),
    "qwen3-moe, a dense layer": ("qwen3_moe", EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]}),
    "qwen3.5, odd heads": ("qwen3_5_text", QWEN3_5 | {"linear_key_head_dim": 12, "linear_value_head_dim": 40}),
    "lfm2, biases": ("lfm2", MODELS["lfm2"][1] | {"conv_bias": True}),
}


def auto_class(name):
    is_wrapped = len((MODELS | NATIVE_ONLY)[name]) > 2
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def depth(name):
    return (tiny.GROUPED | MODELS[name][1])["num_hidden_layers"]


def runs_on_sycl(name):
    return not any(part in name for part in ("moe", "mixtral", "oss", "qwen3.5", "gemma 4", "lfm2"))


def config_of(family, settings):
    settings = tiny.COMMON | tiny.GROUPED | {"max_position_embeddings": 320} | copy.deepcopy(settings)
    return transformers.AutoConfig.for_model(family, **settings)


def save(name, folder, **changes):
    family, settings, *wrapper = (MODELS | NATIVE_ONLY)[name]
    config = config_of(family, settings | changes)
    if wrapper:
        tied = config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(
            wrapper[0], text_config=config.to_dict(), vision_config=dict(wrapper[1]), tie_word_embeddings=tied
        )
    torch.manual_seed(0)
    model = auto_class(name).from_config(config).eval()
    for key, values in model.state_dict().items():
        if values.ndim == 1 or key.endswith("_bias"):
            values.add_(0.1 * torch.randn_like(values))
        elif values.ndim == 3 or key.endswith(("gate.weight", "router.weight", "router.proj.weight")):
            values.normal_(0, 0.4 if "conv" in key else 0.08)
        values.copy_(values.half())  # so that an F16 file is exact
    return tiny.save(model, folder)
