"""From a model's config to a GGUF's keys, and what llama.cpp makes of a file's keys."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import Unsupported, first_line
from woqtool.families import rope
from woqtool.families.architectures import ARCHITECTURES, FULL, Architecture, Settings
from woqtool.families.config_keys import ROPE, Config, language_model, require_known_keys, require_values

ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS = (
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
ROPE_TENSORS = (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS)
NEVER = 1e30  # slows a frequency to nothing
ORIGINAL = "rope.scaling.original_context_length"
FLOAT_ENDINGS = ("epsilon", "scale", "softcapping")
TOLERANCE = 1e-5  # of a number that is kept in 32 bits
# What llama.cpp assumes of a key that is absent.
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
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
}
IDLE = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout")


@dataclass(frozen=True)
class GgufModel:
    """A model in GGUF's terms."""

    architecture: Architecture
    config: Config  # its language model's
    settings: Settings
    rope_tensors: Mapping[str, NDArray[np.float32]]
    contexts: tuple[int, int]  # the one that its config states, and the one that its RoPE reaches

    def is_named(self, architecture: str) -> bool:
        return architecture in (self.architecture.name, *self.architecture.other_names)

    def differences(self, keys: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """What this model calls for and what a file's keys say, wherever llama.cpp would then compute otherwise."""
        prefix = f"{keys['general.architecture']}."
        stated = {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}
        stated = {key: self.settings[key] for key in self.architecture.optional if key in self.settings} | stated
        expected, found = completed(self.settings), completed(stated)
        # Converters differ over whether YaRN stretches the context. It may never pass a window that llama.cpp ignores.
        if found.get("context_length") in self.contexts and found["context_length"] <= expected["context_length"]:
            found["context_length"] = expected["context_length"]
        if "feed_forward_length" not in expected:  # only experts have one
            found.pop("feed_forward_length", None)
        pairs = {key: (expected.get(key), found.get(key)) for key in expected | found}
        return {key: pair for key, pair in pairs.items() if not are_alike(*pair)}


def describe(outer: Config) -> GgufModel:
    """Raises Unsupported for anything that llama.cpp would compute otherwise than transformers does."""
    config = language_model(outer)
    kinds = (outer.get("model_type"), config.get("model_type"))
    architecture = ARCHITECTURES.get("mistral3" if kinds == ("mistral3", "mistral") else str(kinds[1]))
    if architecture is None:
        raise Unsupported(f"the model type {config.get('model_type')}")
    known = [*architecture.keys.values(), *architecture.fixed, *architecture.also_known]
    require_known_keys(config, [*known, ROPE] if architecture.has_rope else known)
    require_values(config, architecture.fixed)
    try:
        return _describe(config, architecture)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"this config ({type(error).__name__}: {first_line(error)})") from error


def _describe(config: Config, architecture: Architecture) -> GgufModel:
    settings = {key: config[theirs] for key, theirs in architecture.keys.items() if config.get(theirs) is not None}
    settings |= {key: float(value) for key, value in settings.items() if key.endswith(FLOAT_ENDINGS)}
    width, heads, stated = settings["embedding_length"], settings["attention.head_count"], settings["context_length"]
    settings.setdefault("attention.head_count_kv", heads)
    settings["attention.value_length"] = size = settings.setdefault("attention.key_length", width // heads)
    if not architecture.any_head_size and heads * size != width:
        raise Unsupported("heads that don't add up to the model's width")
    rotary = config[ROPE].get(FULL, config[ROPE]) if architecture.has_rope else None
    reach = rope.context(rotary, stated)
    windows = (architecture.unapplied_window(config, layer) for layer in range(settings["block_count"]))
    settings["context_length"] = min([reach, *filter(None, windows)])
    settings |= _rope_settings(rotary, size, stated, architecture) if rotary else {}
    settings |= architecture.to_settings(config)
    tensors = _rope_tensors(rotary, settings["attention.key_length"]) if rotary else {}
    return GgufModel(architecture, config, settings, tensors, (stated, reach))


def _rope_settings(rotary: Config, size: int, context: int, architecture: Architecture) -> Settings:
    kind = rotary["rope_type"]
    usual: dict[str, float] = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1}
    usual |= {"truncate": architecture.name != "gpt-oss"}
    if kind == "yarn":
        usual |= {"attention_factor": 1 + 0.1 * math.log(max(rotary["factor"], 1))}
        stated = {"truncate": True} | {key: value for key, value in rotary.items() if value is not None}
        if unusual := [
            key for key in usual if key in stated and not math.isclose(stated[key], usual[key], rel_tol=1e-6)
        ]:
            raise Unsupported(f"this model's RoPE scaling ({', '.join(unusual)})")
    if kind == "llama3" and architecture.name != "llama":
        raise Unsupported(f"this model's RoPE scaling ({kind})")
    turned = int(size * rotary.get("partial_rotary_factor", 1))
    settings: Settings = {"rope.dimension_count": turned, "rope.freq_base": float(rotary["rope_theta"])}
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rotary["factor"])}
    if kind in ("yarn", "longrope"):
        settings[ORIGINAL] = rotary[rope.ORIGINAL]
    if kind == "longrope":
        settings["rope.scaling.attn_factor"] = rope.longrope_gain(rotary, context)
    if kind == "yarn" and not usual["truncate"]:
        settings["rope.scaling.yarn_truncate"] = False
    if rotary.get("mscale") and rotary.get("mscale_all_dim"):
        settings["rope.scaling.yarn_log_multiplier"] = 1.0
    if temperature := rotary.get("llama_4_scaling_beta"):
        settings["attention.temperature_scale"] = float(temperature)
    return settings


def _rope_tensors(rotary: Config, size: int) -> dict[str, NDArray[np.float32]]:
    """How far each frequency is slowed."""
    if rotary["rope_type"] == "longrope":
        return {
            SHORT_FACTORS: np.array(rotary["short_factor"], "f"),
            LONG_FACTORS: np.array(rotary["long_factor"], "f"),
        }
    if rotary["rope_type"] not in ("llama3", "proportional"):
        return {}
    plain = rope.frequencies({**rotary, "rope_type": "default"}, size)[0]
    scaled = rope.table(rotary, size, 0).frequencies
    return {ROPE_FACTORS: np.array([a / b if b else NEVER for a, b in zip(plain, scaled, strict=True)], np.float32)}


def completed(stated: Settings) -> Settings:
    """With the keys that are implied, and without those that change nothing."""
    found = DEFAULTS | {key: value for key, value in stated.items() if key not in IDLE}
    # Blocks that predict further tokens come last, and have no part in the next one.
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
