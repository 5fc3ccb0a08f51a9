"""Converts a model's config to a GGUF's keys, and interprets a file's keys as llama.cpp does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import Unsupported
from woqtool.families import rope
from woqtool.families.config_keys import (
    FULL,
    ROPE,
    AllowedValues,
    Config,
    language_model,
    malformed_as_unsupported,
    require_known,
)
from woqtool.families.row import Architecture, Family, Settings
from woqtool.families.table import FAMILIES

ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)
NEVER = 1e30  # the divisor that stands for a frequency of zero
ORIGINAL = "rope.scaling.original_context_length"
WINDOW = "attention.sliding_window"
# The GGUF key for each quantity that a family's `keys` may name, in the order in which a file has them.
GGUF_KEYS = {
    "layers": "block_count",
    "context": "context_length",
    "width": "embedding_length",
    "mlp_width": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "epsilon": "attention.layer_norm_rms_epsilon",
    "taps": "ssm.conv_kernel",
    "key_size": "ssm.state_size",
    "key_heads": "ssm.group_count",
    "value_heads": "ssm.time_step_rank",
    "window": WINDOW,
    "original_context": ORIGINAL,
    "logit_cap": "final_logit_softcapping",
    "shared_layers": "attention.shared_kv_layers",
    "experts": "expert_count",
    "chosen": "expert_used_count",
    "expert_width": "expert_feed_forward_length",
    "score_scale": "attention.scale",
    "embedding_gain": "embedding_scale",
    "branch_gain": "residual_scale",
    "logit_divisor": "logit_scale",
}
FLOAT_ENDINGS = ("epsilon", "scale", "softcapping")  # keys that end so are floats, even where a config has an int
TOLERANCE = 1e-5  # relative, since a GGUF stores floats in 32 bits
# The values that llama.cpp assumes for absent keys.
DEFAULTS = {
    "rope.freq_base": 10_000.0,
    "rope.freq_base_swa": 10_000.0,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "rope.scaling.yarn_truncate": True,
    "attention.causal": True,
    WINDOW: 0,
    "expert_count": 0,
    "expert_used_count": 0,
}
IDLE = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout")


@dataclass(frozen=True)
class GgufModel:
    """A model as a GGUF describes it: its architecture, its keys and its RoPE tensors."""

    family: Family
    architecture: Architecture
    settings: Settings
    rope_tensors: Mapping[str, NDArray[np.float32]]
    contexts: tuple[int, int]  # the context that the config states, and the context after RoPE scaling

    def is_named(self, architecture: str) -> bool:
        return architecture in (self.architecture.name, *self.architecture.other_names)

    def differences(self, keys: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Returns the expected and the actual value of each key whose difference changes what llama.cpp computes."""
        prefix = f"{keys['general.architecture']}."
        stated = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
        stated = {key: self.settings[key] for key in self.architecture.optional if key in self.settings} | stated
        expected, found = completed(self.settings), completed(stated)
        # Converters disagree on whether YaRN extends the context, so both lengths pass, unless one exceeds a sliding
        # window that llama.cpp ignores.
        if found.get("context_length") in self.contexts and found["context_length"] <= expected["context_length"]:
            found["context_length"] = expected["context_length"]
        if "feed_forward_length" not in expected:  # a model with only experts has no use for this key
            found.pop("feed_forward_length", None)
        pairs = {key: (expected.get(key), found.get(key)) for key in expected | found}
        return {key: pair for key, pair in pairs.items() if not are_alike(*pair)}


def copied_keys(family: Family, architecture: Architecture) -> dict[str, str]:
    """Returns the config key for each GGUF key that is a plain copy of one, in the file's order."""
    usual = {key: family.keys[quantity] for quantity, key in GGUF_KEYS.items() if quantity in family.keys}
    kept = {key: config_key for key, config_key in usual.items() if config_key not in architecture.keys.values()}
    return {**kept, **architecture.keys}


def fixed_values(family: Family, architecture: Architecture) -> AllowedValues:
    """Returns the values that config keys may have in a GGUF. The architecture's limits override the family's."""
    inherited = {key: values for key, values in family.fixed.items() if key not in architecture.fixed}
    return {**architecture.fixed, **inherited}


def ignores_window(family: Family, architecture: Architecture) -> bool:
    """Whether the family may have a sliding window that llama.cpp doesn't apply."""
    return "sliding_window" in family.known_keys and not architecture.applies_window


@malformed_as_unsupported()
def describe(outer: Config) -> GgufModel:
    """Returns the GGUF keys of a resolved config. Raises Unsupported if llama.cpp would compute it differently."""
    config = language_model(outer)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None or family.gguf is None:
        raise Unsupported(f"the model type {config.get('model_type')}")
    architecture = family.wrapped_gguf.get(outer["model_type"], family.gguf)
    require_known(config, family.known_keys.difference(architecture.lacks), fixed_values(family, architecture))

    copied = copied_keys(family, architecture)
    settings = {key: config[config_key] for key, config_key in copied.items() if config.get(config_key) is not None}
    settings |= {key: float(value) for key, value in settings.items() if key.endswith(FLOAT_ENDINGS)}
    width, heads, stated = settings["embedding_length"], settings["attention.head_count"], settings["context_length"]
    settings.setdefault("attention.head_count_kv", heads)
    settings["attention.value_length"] = size = settings.setdefault("attention.key_length", width // heads)
    if not architecture.any_head_size and heads * size != width:
        raise Unsupported("heads that don't add up to the model's width")
    rotary = None if family.positions else config[ROPE].get(FULL, config[ROPE])
    reach = rope.context(rotary, stated)
    layers = range(settings["block_count"])
    windows = [family.window(config, layer) for layer in layers] if ignores_window(family, architecture) else []
    settings["context_length"] = min([reach, *filter(None, windows)])
    settings |= _rope_settings(rotary, size, stated, architecture) if rotary else {}
    settings |= architecture.to_settings(config)
    tensors = _rope_tensors(rotary, settings["attention.key_length"]) if rotary else {}
    return GgufModel(family, architecture, settings, tensors, (stated, reach))


def _rope_settings(rotary: Config, size: int, context: int, architecture: Architecture) -> Settings:
    kind = rotary["rope_type"]
    usual: dict[str, float] = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
    usual |= {"truncate": architecture.truncates_yarn}
    if kind == "yarn":
        usual |= {"attention_factor": 1 + 0.1 * math.log(max(rotary["factor"], 1))}
        stated = {"truncate": True} | {key: value for key, value in rotary.items() if value is not None}
        unusual = [key for key in usual if key in stated and not math.isclose(stated[key], usual[key], rel_tol=1e-6)]
        if unusual:
            raise Unsupported(f"this model's RoPE scaling ({', '.join(unusual)})")
    if kind == "llama3" and not architecture.has_llama3_rope:
        raise Unsupported(f"this model's RoPE scaling ({kind})")
    rotated = int(size * rotary.get("partial_rotary_factor", 1))
    settings: Settings = {"rope.dimension_count": rotated, "rope.freq_base": float(rotary["rope_theta"])}
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rotary["factor"])}
    if kind in ("yarn", "longrope"):
        settings[ORIGINAL] = rotary[rope.ORIGINAL]
    if kind == "longrope":
        settings["rope.scaling.attn_factor"] = rope.longrope_gain(rotary, context)
    if kind == "yarn" and not architecture.truncates_yarn:
        settings["rope.scaling.yarn_truncate"] = False
    if rotary.get("mscale") and rotary.get("mscale_all_dim"):
        settings["rope.scaling.yarn_log_multiplier"] = 1.0
    if temperature := rotary.get("llama_4_scaling_beta"):
        settings["attention.temperature_scale"] = float(temperature)
    return settings


def _rope_tensors(rotary: Config, size: int) -> dict[str, NDArray[np.float32]]:
    """Returns the tensors by which llama.cpp divides RoPE's frequencies, for the types of scaling that need any."""
    if rotary["rope_type"] == "longrope":
        factors = {SHORT_FACTORS: rotary["short_factor"], LONG_FACTORS: rotary["long_factor"]}
        return {name: np.array(values, np.float32) for name, values in factors.items()}
    if rotary["rope_type"] not in ("llama3", "proportional"):
        return {}
    plain = rope.frequencies({**rotary, "rope_type": "default"}, size)[0]
    scaled = rope.table(rotary, size, 0).frequencies
    return {ROPE_FACTORS: np.array([a / b if b else NEVER for a, b in zip(plain, scaled, strict=True)], np.float32)}


def completed(stated: Settings) -> Settings:
    """Returns a file's keys in canonical form: with those that llama.cpp infers, and without those that are idle."""
    found = DEFAULTS | {key: value for key, value in stated.items() if key not in IDLE}
    # Blocks for multi-token prediction come last, and have no part in predicting the next token.
    spare, depth = found.pop("nextn_predict_layers", 0), found.get("block_count")
    if type(spare) is type(depth) is int:
        found = {key: x[: depth - spare] if type(x) is list and len(x) == depth else x for key, x in found.items()}
        found["block_count"] = depth - spare
    for key in ("feed_forward_length", "attention.head_count_kv"):
        if isinstance(values := found.get(key), list) and len(set(values)) == 1:
            found[key] = values[0]
    width, heads = found.get("embedding_length"), found.get("attention.head_count")
    if type(width) is int and type(heads) is int and heads > 0:
        implied = dict.fromkeys(("attention.key_length", "attention.value_length"), width // heads)
        found = implied | {"attention.head_count_kv": heads} | found
        found.setdefault("rope.dimension_count", found["attention.key_length"])
    if found["rope.scaling.factor"] in (0, 1) or found["rope.scaling.type"] == "none":
        found |= {"rope.scaling.type": "none", "rope.scaling.factor": 1.0}
    original = found.pop(ORIGINAL, found.get("context_length"))
    if found["rope.scaling.type"] == "yarn" or found["rope.scaling.attn_factor"] != 1:
        found[ORIGINAL] = original
    return found


def are_alike(a: Any, b: Any) -> bool:
    return math.isclose(a, b, rel_tol=TOLERANCE) if type(a) is type(b) is float else a == b
