"""The GGUF keys of each family that are not plain copies of config keys.

`*_settings` computes them from a config, and raises Unsupported for a config that llama.cpp would compute differently.
`*_config` is the inverse: it returns what to change in the `config` that the GGUF's other keys gave.
"""

from typing import Any

from woqtool.base.errors import Unsupported
from woqtool.families.config_keys import FULL, ROPE, SLIDING, Config, lfm2_mlp_width
from woqtool.families.row import Settings


def _require(condition: object, what: str) -> None:
    if not condition:
        raise Unsupported(what)


def _periodic_types(period: int, depth: int, usual: str) -> list[str]:
    """Returns the layer types of a model in which each `period` layers end with one of full attention."""
    return [usual if (layer + 1) % period else FULL for layer in range(depth)]


def _require_pattern(config: Config, period: int, usual: str) -> None:
    _require(config["layer_types"] == _periodic_types(period, config["num_hidden_layers"], usual), "these layer_types")


def _by_layer(settings: Settings, key: str) -> list[Any]:
    """Returns a key's value for each layer, whether the GGUF has a list or one value for all layers."""
    return settings[key] if isinstance(settings[key], list) else [settings[key]] * settings["block_count"]


def _local_rope_settings(config: Config) -> Settings:
    _require(config[ROPE][SLIDING]["rope_type"] == "default", "scaled RoPE in windowed layers")
    return {"rope.freq_base_swa": float(config[ROPE][SLIDING]["rope_theta"])}


def _local_rope_config(settings: Settings, config: Config) -> dict[str, Any]:
    """Returns RoPE's parameters by layer type, since Gemma's sliding-window layers have a base of their own."""
    local = {"rope_type": "default", "rope_theta": settings["rope.freq_base_swa"]}
    return {ROPE: {FULL: config[ROPE], SLIDING: local}}


def _gemma3_query_scalar(config: Config) -> int:
    """Returns the value that llama.cpp assumes, as no GGUF key holds it. The model with 62 layers is the exception."""
    is_exception = config["num_hidden_layers"] == 62
    return config["hidden_size"] // config["num_attention_heads"] if is_exception else config["head_dim"]


def gemma3_settings(config: Config) -> Settings:
    _require_pattern(config, 6, SLIDING)
    _require(config["sliding_window"], "a Gemma 3 without a window")  # llama.cpp then has one RoPE base for all layers.
    _require(config["query_pre_attn_scalar"] == _gemma3_query_scalar(config), "this query_pre_attn_scalar")
    return _local_rope_settings(config)


def gemma3_config(settings: Settings, config: Config) -> Config:
    return _local_rope_config(settings, config) | {
        "layer_types": _periodic_types(6, settings["block_count"], SLIDING),
        "query_pre_attn_scalar": _gemma3_query_scalar(config),
    }


def gemma4_settings(config: Config) -> Settings:
    kinds = config["layer_types"]
    inner = config["intermediate_size"]
    own = {int(layer): keys for layer, keys in (config.get("per_layer_config") or {}).items()}
    full = own.get(kinds.index(FULL), {})
    _require(own == {layer: full for layer, kind in enumerate(kinds) if kind == FULL and full}, "this per_layer_config")
    first_shared = len(kinds) - config["num_kv_shared_layers"]
    _require(first_shared == len(kinds) or kinds[first_shared - 2 : first_shared] == [SLIDING, FULL], "this sharing")
    _require(config[ROPE][FULL]["rope_type"] == "proportional", "this RoPE in global layers")
    size = full.get("head_dim", config["head_dim"])
    heads = config["num_key_value_heads"]
    widths = [inner * (2 if config["use_double_wide_mlp"] and i >= first_shared else 1) for i in range(len(kinds))]
    size_keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return _local_rope_settings(config) | {
        "final_logit_softcapping": float(config.get("final_logit_softcapping") or 0),  # Without it, llama.cpp takes 30.
        "feed_forward_length": widths,
        "attention.head_count_kv": [full.get("num_key_value_heads", heads) if x == FULL else heads for x in kinds],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        **dict.fromkeys(size_keys, size),
        **{f"{key}_swa": config["head_dim"] for key in size_keys},
    }


def gemma4_config(settings: Settings, config: Config) -> Config:
    kinds = [SLIDING if is_local else FULL for is_local in settings["attention.sliding_window_pattern"]]
    widths = _by_layer(settings, "feed_forward_length")
    heads = _by_layer(settings, "attention.head_count_kv")
    full = {"head_dim": settings["attention.key_length"], "num_key_value_heads": heads[kinds.index(FULL)]}
    return _local_rope_config(settings, config) | {
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        "layer_types": kinds,
        "intermediate_size": widths[0],
        "enable_moe_block": settings["expert_count"] > 0,
        "use_double_wide_mlp": widths[-1] > widths[0],
        "head_dim": settings["attention.key_length_swa"],
        "num_key_value_heads": heads[0],
        "hidden_size_per_layer_input": settings["embedding_length_per_layer_input"],
        "per_layer_config": {str(layer): full for layer, kind in enumerate(kinds) if kind == FULL},
    }


def smollm3_settings(config: Config) -> Settings:
    pattern = [bool(has_rope) for has_rope in config["no_rope_layers"][: config["num_hidden_layers"]]]
    _require(pattern == [bool((layer + 1) % 4) for layer in range(len(pattern))], "these no_rope_layers")
    return {"attention.rope_pattern": pattern}


def smollm3_config(settings: Settings, config: Config) -> Config:
    return {"no_rope_layers": [int((layer + 1) % 4 > 0) for layer in range(settings["block_count"])]}


def qwen3_5_settings(config: Config) -> Settings:
    period = config["layer_types"].index(FULL) + 1
    size = config["linear_value_head_dim"]
    _require_pattern(config, period, "linear_attention")
    _require(size == config["linear_key_head_dim"] and size % 32 == 0, "delta-net heads of these sizes")
    return {
        "ssm.inner_size": size * config["linear_num_value_heads"],
        "full_attention_interval": period,
        "attention.recurrent_layers": [kind != FULL for kind in config["layer_types"]],
        "rope.dimension_sections": [*config[ROPE].get("mrope_section", (11, 11, 10)), 0][:4],
    }


def qwen3_5_config(settings: Settings, config: Config) -> Config:
    kinds = _periodic_types(settings["full_attention_interval"], settings["block_count"], "linear_attention")
    return {"layer_types": kinds, "linear_value_head_dim": settings["ssm.state_size"]}


def gpt_oss_settings(config: Config) -> Settings:
    _require_pattern(config, 2, SLIDING)
    return {"expert_feed_forward_length": config["intermediate_size"]}


def gpt_oss_config(settings: Settings, config: Config) -> Config:
    return {"layer_types": _periodic_types(2, settings["block_count"], SLIDING)}


def lfm2_settings(config: Config) -> Settings:
    heads = [0 if kind == "conv" else config["num_key_value_heads"] for kind in config["layer_types"]]
    width = lfm2_mlp_width(config, config["intermediate_size"])
    return {"attention.head_count_kv": heads, "feed_forward_length": width}


def lfm2_config(settings: Settings, config: Config) -> Config:
    heads = _by_layer(settings, "attention.head_count_kv")
    kinds = [FULL if count else "conv" for count in heads]
    return {"layer_types": kinds, "num_key_value_heads": max(heads), "block_auto_adjust_ff_dim": False}


def phi3_settings(config: Config) -> Settings:
    return {"attention.sliding_window": config["sliding_window"] or 0}
