"""What a GGUF's keys say of its model, as llama.cpp takes them, and the config that says the same to transformers."""

from collections.abc import Mapping
from typing import Any

from woqtool.engine import rope
from woqtool.errors import Unsupported
from woqtool.formats.gguf.architectures import ARCHITECTURES
from woqtool.formats.gguf.header import TensorInfo

# The keys behind GGUFWriter's `add_` settings, where the two differ.
KEYS = {
    "head_count": "attention.head_count",
    "head_count_kv": "attention.head_count_kv",
    "key_length": "attention.key_length",
    "layer_norm_rms_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
}
# What llama.cpp assumes of a key that is absent.
DEFAULTS = {
    "rope.freq_base": 10_000.0,
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
}
IDLE = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout")


def model_settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The architecture's own keys, without their prefix, and with those that are implied."""
    prefix = f"{keys['general.architecture']}."
    found = DEFAULTS | {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
    width, heads = found.get("embedding_length"), found.get("attention.head_count")
    if type(width) is int and type(heads) is int and heads > 0:
        found.setdefault("attention.head_count_kv", heads)
        found.setdefault("attention.value_length", width // heads)
        found.setdefault("rope.dimension_count", found.setdefault("attention.key_length", width // heads))
    if found["rope.scaling.factor"] in (0, 1) or found.setdefault("rope.scaling.type", "linear") == "none":
        found |= {"rope.scaling.type": "none", "rope.scaling.factor": 1.0}
    original = found.pop("rope.scaling.original_context_length", found.get("context_length"))
    if found["rope.scaling.type"] == "yarn":
        found["rope.scaling.original_context_length"] = original
    return {key: value for key, value in found.items() if key not in IDLE}


def config_of(keys: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Raises Unsupported for anything that transformers would then compute otherwise than llama.cpp does."""
    name = keys["general.architecture"]
    model_type = next((key for key, row in ARCHITECTURES.items() if row.name == name), None)
    if model_type is None:
        raise Unsupported(f"the architecture {name}")
    architecture, settings = ARCHITECTURES[model_type], model_settings(keys)
    config = {theirs: settings.pop(KEYS.get(ours, ours), None) for ours, theirs in architecture.keys.items()}
    config |= {
        "model_type": model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    for key, tensor in (("attention_bias", "blk.0.attn_q.bias"), ("mlp_bias", "blk.0.ffn_up.bias")):
        config |= {key: tensor in tensors} if key in architecture.also_known else {}
    if "rope_parameters" in architecture.also_known:
        config["rope_parameters"] = _rope(settings)
    size = model_settings(keys).get("attention.key_length")
    implied = DEFAULTS | dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
    implied |= {"rope.scaling.type": "none", "attention.head_count_kv": config[architecture.keys["head_count"]]}
    if unknown := [key for key, value in settings.items() if implied.get(key) != value]:
        raise Unsupported(f"the setting {name}.{unknown[0]}")
    return config


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes its keys out of `settings`."""
    parameters = {"rope_type": "default", "rope_theta": settings.pop("rope.freq_base")}
    if settings["rope.scaling.type"] in ("linear", "yarn"):
        parameters |= {"rope_type": settings.pop("rope.scaling.type"), "factor": settings.pop("rope.scaling.factor")}
    if parameters["rope_type"] == "yarn":
        parameters[rope.ORIGINAL] = settings.pop("rope.scaling.original_context_length")
    return parameters
