"""The model types that llama.cpp computes as transformers does, and their settings there. Each is a row."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from woqtool.engine import rope
from woqtool.engine.config_keys import ROPE_KEYS, WINDOW_KEYS, Config, require_known_keys, window_by_layer
from woqtool.errors import Unsupported

LLAMA_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "key_length": "head_dim",
    "layer_norm_rms_eps": "rms_norm_eps",
}
GPT2_KEYS = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "head_count": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
}
SILU = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True)
class Architecture:
    name: str
    keys: Mapping[str, str]  # the config's key for each of GGUFWriter's `add_` settings
    fixed: Mapping[str, tuple[object, ...]]  # keys of which llama.cpp has only these values
    also_known: tuple[str, ...] = ("rope_parameters",)
    window: Callable[[Config, int], int | None] = lambda config, layer: None
    pairs_neighbours: bool = False  # its RoPE does, where transformers' pairs a head's two halves
    any_head_size: bool = True  # or else the heads must add up to the model's width


_QWEN: dict[str, Any] = {"also_known": ("rope_parameters", *WINDOW_KEYS), "window": window_by_layer}
ARCHITECTURES = {
    "llama": Architecture(
        "llama", LLAMA_KEYS, SILU, ("rope_parameters", "attention_bias", "mlp_bias"), pairs_neighbours=True
    ),
    "mistral": Architecture(
        "llama",
        LLAMA_KEYS,
        SILU,
        ("rope_parameters", "sliding_window"),
        lambda config, _: config["sliding_window"],
        pairs_neighbours=True,
    ),
    "qwen2": Architecture("qwen2", LLAMA_KEYS, SILU, **_QWEN, any_head_size=False),
    "qwen3": Architecture("qwen3", LLAMA_KEYS, SILU | {"attention_bias": (False,)}, **_QWEN),
    "gpt2": Architecture(
        "gpt2",
        GPT2_KEYS,
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        also_known=(),
        any_head_size=False,
    ),
}


def architecture_of(config: Config) -> Architecture:
    """Raises Unsupported for anything that llama.cpp would compute otherwise than transformers does."""
    architecture = ARCHITECTURES.get(str(config.get("model_type")))
    if architecture is None:
        raise Unsupported(f"the model type {config.get('model_type')}")
    require_known_keys(config, [*architecture.keys.values(), *architecture.fixed, *architecture.also_known])
    for key, values in architecture.fixed.items():
        if config.get(key) not in values:
            raise Unsupported(f"a {architecture.name} whose {key} is {config.get(key)}")
    settings = read_settings(config, architecture)
    if (
        not architecture.any_head_size
        and settings["head_count"] * settings["key_length"] != settings["embedding_length"]
    ):
        raise Unsupported("heads that don't add up to the model's width")
    _require_rope(config.get("rope_parameters") or {"rope_type": "default"}, architecture)
    return architecture


def read_settings(config: Config, architecture: Architecture) -> dict[str, Any]:
    """In the order in which they are written. llama.cpp has no sliding window for these, so one cuts the context."""
    stated = {name: config[key] for name, key in architecture.keys.items() if config.get(key) is not None}
    try:
        depth, width, heads = stated["block_count"], stated["embedding_length"], stated["head_count"]
        size, windows = stated.get("key_length", width // heads), (architecture.window(config, i) for i in range(depth))
        settings = {
            "block_count": depth,
            "context_length": min([full_context(config, architecture), *filter(None, windows)]),
            "embedding_length": width,
            "feed_forward_length": stated.get("feed_forward_length", 4 * width),
            "head_count": heads,
            "head_count_kv": stated.get("head_count_kv", heads),
            "key_length": size,
            "value_length": size,
        }
    except (ArithmeticError, LookupError, TypeError) as error:
        raise Unsupported(f"this config ({type(error).__name__}: {error})") from error
    return settings | {name: value for name, value in stated.items() if name not in settings}


def full_context(config: Config, architecture: Architecture) -> int:
    return rope.context(config.get("rope_parameters"), config[architecture.keys["context_length"]])


def _require_rope(parameters: Mapping[str, Any], architecture: Architecture) -> None:
    kind = parameters.get("rope_type")
    usual: dict[str, float] = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    usual["attention_factor"] = 1 + 0.1 * math.log(max(parameters.get("factor") or 1, 1))
    stated = {key: parameters[key] for key in usual if kind == "yarn" and parameters.get(key) is not None}
    unusual = [key for key, value in stated.items() if not math.isclose(value, usual[key], rel_tol=1e-6)]
    if unusual or kind not in ROPE_KEYS or (kind == "llama3" and architecture.name != "llama"):
        raise Unsupported(f"this model's RoPE scaling ({', '.join(unusual) or kind})")
