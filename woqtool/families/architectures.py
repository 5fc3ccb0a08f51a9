"""The model types that llama.cpp computes as transformers does, and their keys there. Each is a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from woqtool.base.errors import Unsupported
from woqtool.families.config_keys import (
    LFM2_WIDTH_KEYS,
    LONGROPE_KEYS,
    ROPE,
    WINDOW_KEYS,
    Config,
    lfm2_mlp_width,
    rope_keys,
    window_by_layer,
)

Settings = dict[str, Any]  # a GGUF's keys, without the architecture's name before them
SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Architecture:
    name: str
    keys: Mapping[str, str]  # the config's key for each of the file's that is a plain copy
    fixed: Mapping[str, tuple[object, ...]]  # keys of which llama.cpp has only these values
    also_known: tuple[str, ...] = ()
    to_settings: Callable[[Config], Settings] = lambda config: {}  # the others. It may raise Unsupported
    to_config: Callable[[Settings], dict[str, Any]] = lambda settings: {}  # and the way back
    optional: tuple[str, ...] = ()  # keys for which llama.cpp assumes the only value that woq writes
    unapplied_window: Callable[[Config, int], int | None] = lambda config, layer: None
    has_rope: bool = True
    pairs_neighbours: bool = False  # its RoPE does, where transformers' pairs a head's two halves
    any_head_size: bool = True  # or else the heads must add up to the model's width
    shifts_norms: bool = False  # they multiply by 1 + weight, and the file has that sum
    interleaves_experts: bool = False  # an expert's gate and up alternate, and are stored [k, n]
    fuses_experts: bool = False  # the file has their gate and up as one tensor
    model_type: str | None = None  # if it isn't the row's own key
    other_names: tuple[str, ...] = ()  # under which llama.cpp computes the same


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def _every(period: int, depth: int, usual: str, last: str) -> list[str]:
    return [usual if (layer + 1) % period else last for layer in range(depth)]


def _require_pattern(config: Config, period: int, usual: str) -> None:
    _require(config["layer_types"] == _every(period, config["num_hidden_layers"], usual, FULL), "these layer_types")


def _local_rope(config: Config) -> Settings:
    _require(config[ROPE][SLIDING]["rope_type"] == "default", "scaled RoPE in windowed layers")
    return {"rope.freq_base_swa": float(config[ROPE][SLIDING]["rope_theta"])}


def _gemma3_query_scalar(depth: int, width: int, heads: int, head_size: int) -> int:
    """No key holds it. llama.cpp knows the one model that differs by its depth."""
    return width // heads if depth == 62 else head_size


def _gemma3(config: Config) -> Settings:
    _require_pattern(config, 6, SLIDING)
    sizes = (config[key] for key in ("num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"))
    _require(config["query_pre_attn_scalar"] == _gemma3_query_scalar(*sizes), "this query_pre_attn_scalar")
    return _local_rope(config)


def _gemma3_config(settings: Settings) -> dict[str, Any]:
    sizes = (
        settings[key] for key in ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
    )
    return {"query_pre_attn_scalar": _gemma3_query_scalar(*sizes)}


def _gemma4(config: Config) -> Settings:
    kinds, inner = config["layer_types"], config["intermediate_size"]
    own = {int(layer): keys for layer, keys in (config.get("per_layer_config") or {}).items()}
    full = own.get(kinds.index(FULL), {})
    _require(own == {layer: full for layer, kind in enumerate(kinds) if kind == FULL and full}, "this per_layer_config")
    first_shared = len(kinds) - config["num_kv_shared_layers"]
    _require(first_shared == len(kinds) or kinds[first_shared - 2 : first_shared] == [SLIDING, FULL], "this sharing")
    _require(config[ROPE][FULL]["rope_type"] == "proportional", "this RoPE in global layers")
    size, heads = full.get("head_dim", config["head_dim"]), config["num_key_value_heads"]
    widths = [inner * (2 if config["use_double_wide_mlp"] and i >= first_shared else 1) for i in range(len(kinds))]
    return _local_rope(config) | {
        "feed_forward_length": widths,
        "attention.head_count_kv": [full.get("num_key_value_heads", heads) if x == FULL else heads for x in kinds],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), config["head_dim"]
        ),
    }


def by_layer(settings: Settings, key: str) -> list[Any]:
    """Some keys have one value for all layers, or a list."""
    return settings[key] if isinstance(settings[key], list) else [settings[key]] * settings["block_count"]


def _gemma4_config(settings: Settings) -> dict[str, Any]:
    kinds = [SLIDING if is_local else FULL for is_local in settings["attention.sliding_window_pattern"]]
    widths, heads = by_layer(settings, "feed_forward_length"), by_layer(settings, "attention.head_count_kv")
    full = {"head_dim": settings["attention.key_length"], "num_key_value_heads": heads[kinds.index(FULL)]}
    return {
        "layer_types": kinds,
        "intermediate_size": widths[0],
        "enable_moe_block": settings["expert_count"] > 0,
        "use_double_wide_mlp": widths[-1] > widths[0],
        "head_dim": settings["attention.key_length_swa"],
        "num_key_value_heads": heads[0],
        "hidden_size_per_layer_input": settings["embedding_length_per_layer_input"],
        "per_layer_config": {str(layer): full for layer, kind in enumerate(kinds) if kind == FULL},
    }


def _smollm3(config: Config) -> Settings:
    pattern = [bool(turns) for turns in config["no_rope_layers"][: config["num_hidden_layers"]]]
    _require(pattern == [bool((layer + 1) % 4) for layer in range(len(pattern))], "these no_rope_layers")
    return {"attention.rope_pattern": pattern}


def _qwen3_5(config: Config) -> Settings:
    period, size = config["layer_types"].index(FULL) + 1, config["linear_value_head_dim"]
    _require_pattern(config, period, "linear_attention")
    _require(size == config["linear_key_head_dim"] and size % 32 == 0, "delta-net heads of these sizes")
    return {
        "ssm.inner_size": size * config["linear_num_value_heads"],
        "full_attention_interval": period,
        "attention.recurrent_layers": [kind != FULL for kind in config["layer_types"]],
        "rope.dimension_sections": [*config[ROPE].get("mrope_section", (11, 11, 10)), 0][:4],
    }


def _qwen3_5_config(settings: Settings) -> dict[str, Any]:
    kinds = _every(settings["full_attention_interval"], settings["block_count"], "linear_attention", FULL)
    return {"layer_types": kinds, "linear_value_head_dim": settings["ssm.state_size"]}


def _gpt_oss(config: Config) -> Settings:
    _require_pattern(config, 2, SLIDING)
    return {"expert_feed_forward_length": config["intermediate_size"]}


def _lfm2(config: Config) -> Settings:
    heads = [0 if kind == "conv" else config["num_key_value_heads"] for kind in config["layer_types"]]
    return {
        "attention.head_count_kv": heads,
        "feed_forward_length": lfm2_mlp_width(config, config["intermediate_size"]),
    }


def _lfm2_config(settings: Settings) -> dict[str, Any]:
    heads = by_layer(settings, "attention.head_count_kv")
    kinds = [FULL if count else "conv" for count in heads]
    return {"layer_types": kinds, "num_key_value_heads": max(heads), "block_auto_adjust_ff_dim": False}


_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_GEMMA_KEYS = _KEYS | _WINDOW | {"final_logit_softcapping": "final_logit_softcapping"}
_SILU: dict[str, tuple[object, ...]] = {"hidden_act": ("silu", "swish")}
_NO_BIAS: dict[str, tuple[object, ...]] = {"attention_bias": (False, None)}
_GEMMA = _NO_BIAS | {"hidden_activation": ("gelu_pytorch_tanh",)}
_BIASES = ("attention_bias", "mlp_bias")
_MISTRAL = Architecture(
    "llama",
    _KEYS,
    _SILU,
    ("sliding_window",),
    unapplied_window=lambda config, _: config["sliding_window"],
    pairs_neighbours=True,
)
_QWEN3_5 = Architecture(
    "qwen35",
    _KEYS
    | {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    },
    _SILU | _NO_BIAS,
    (
        *("layer_types", "full_attention_interval", "linear_value_head_dim", "partial_rotary_factor"),
        *rope_keys("partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    ),
    _qwen3_5,
    _qwen3_5_config,
    optional=("attention.recurrent_layers",),
    shifts_norms=True,
)
_GEMMA4 = Architecture(
    "gemma4",
    _GEMMA_KEYS
    | {
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    },
    _GEMMA | {"use_bidirectional_attention": (None, "vision")},
    (
        *("layer_types", "per_layer_config", "use_double_wide_mlp", "attention_k_eq_v", "enable_moe_block"),
        *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *rope_keys("proportional", "partial_rotary_factor"),
    ),
    _gemma4,
    _gemma4_config,
    fuses_experts=True,
)
ARCHITECTURES = {
    "llama": Architecture("llama", _KEYS, _SILU, _BIASES, pairs_neighbours=True),
    "mistral": _MISTRAL,
    "mixtral": replace(_MISTRAL, keys=_KEYS | _EXPERTS),
    "mistral3": replace(_MISTRAL, name="mistral3", model_type="mistral", other_names=("llama",)),
    "ministral3": replace(
        _MISTRAL,
        name="mistral3",
        also_known=(
            "sliding_window",
            *rope_keys("mscale", "mscale_all_dim", "llama_4_scaling_beta", "max_position_embeddings"),
        ),
    ),
    "qwen2": Architecture("qwen2", _KEYS, _SILU, WINDOW_KEYS, unapplied_window=window_by_layer, any_head_size=False),
    "qwen3": Architecture("qwen3", _KEYS, _SILU | _NO_BIAS, WINDOW_KEYS, unapplied_window=window_by_layer),
    "qwen3_moe": Architecture(
        "qwen3moe",
        _KEYS | _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
        _SILU | _NO_BIAS | {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
        WINDOW_KEYS[1:],
        unapplied_window=_MISTRAL.unapplied_window,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        name="qwen35moe",
        keys={key: theirs for key, theirs in _QWEN3_5.keys.items() if key != "feed_forward_length"}
        | _EXPERTS
        | {
            "expert_count": "num_experts",
            "expert_feed_forward_length": "moe_intermediate_size",
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        },
    ),
    "gemma3_text": Architecture(
        "gemma3",
        _GEMMA_KEYS,
        _GEMMA | {"use_bidirectional_attention": (False, None), "attn_logit_softcapping": (None,)},
        ("layer_types", "sliding_window_pattern", "query_pre_attn_scalar"),
        _gemma3,
        _gemma3_config,
        shifts_norms=True,
    ),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "phi3": Architecture(
        "phi3",
        _KEYS | _WINDOW | {"rope.scaling.original_context_length": "original_max_position_embeddings"},
        _SILU,
        ("partial_rotary_factor", *rope_keys("longrope", "partial_rotary_factor", *LONGROPE_KEYS)),
        lambda config: {"attention.sliding_window": config["sliding_window"] or 0},
        lambda settings: {"sliding_window": None},
        unapplied_window=_MISTRAL.unapplied_window,
        any_head_size=False,
    ),
    "granite": Architecture(
        "granite",
        _KEYS
        | {
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        _SILU,
        _BIASES,
        pairs_neighbours=True,
    ),
    "smollm3": Architecture(
        "smollm3",
        _KEYS,
        _SILU | _NO_BIAS,
        (*WINDOW_KEYS, "no_rope_layers", "no_rope_layer_interval"),
        _smollm3,
        optional=("attention.rope_pattern",),
        unapplied_window=window_by_layer,
        pairs_neighbours=True,
    ),
    "olmo2": Architecture("olmo2", _KEYS, _SILU | _NO_BIAS, any_head_size=False),
    "gpt_oss": Architecture(
        "gpt-oss",
        _KEYS | _EXPERTS | _WINDOW,
        {"attention_bias": (True,), "swiglu_alpha": (1.702, None), "swiglu_limit": (7.0, None)},
        ("layer_types", "hidden_act"),
        _gpt_oss,
        optional=("rope.scaling.yarn_truncate",),
        interleaves_experts=True,
    ),
    "lfm2": Architecture(
        "lfm2",
        _KEYS | {"attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache"},
        {"conv_bias": (False,)},
        ("layer_types", "full_attn_idxs", "hidden_act", *LFM2_WIDTH_KEYS),
        _lfm2,
        _lfm2_config,
        any_head_size=False,
    ),
    "gpt2": Architecture(
        "gpt2",
        {
            "block_count": "n_layer",
            "context_length": "n_positions",
            "embedding_length": "n_embd",
            "feed_forward_length": "n_inner",
            "attention.head_count": "n_head",
            "attention.layer_norm_epsilon": "layer_norm_epsilon",
        },
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        to_settings=lambda config: {"feed_forward_length": config["n_inner"] or 4 * config["n_embd"]},
        has_rope=False,
        any_head_size=False,
    ),
}
