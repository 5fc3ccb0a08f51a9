"""Reads a GGUF's keys as the config that transformers would have for the model. It needs no transformers."""

import math
from typing import Any

import numpy as np

from woqtool.base.errors import Unsupported, first_line
from woqtool.families import rope
from woqtool.families.config_keys import FULL, ROPE
from woqtool.families.row import Architecture, Family, Settings
from woqtool.families.table import FAMILIES
from woqtool.storage.gguf import settings as gguf_settings
from woqtool.storage.gguf.header import damaged
from woqtool.storage.gguf.reader import GgufFile

# No GGUF key says whether linears have biases. These tensors show it, in the order of a family's `biases`.
BIASES = ("blk.0.attn_q.bias", "blk.0.attn_output.bias", "blk.0.ffn_up.bias")
# llama.cpp also reads keys that start with these, whatever the architecture, and they change what it computes.
OTHER_PREFIXES = ("adapter.", "lilicorr.", "prism.", "xielu.")
LENGTHS = ("context_length", gguf_settings.ORIGINAL, gguf_settings.WINDOW)  # the settings that count positions
MOST_POSITIONS, LARGEST_SIZE = 2**31 - 1, 2**20  # Larger settings would only make a damaged file slow to refuse.
# llama.cpp needs these settings, or takes a zero for their absence.
NEVER_ZERO = ("embedding_scale", "residual_scale", "logit_scale", "attention.scale", "rope.freq_base", "context_length")


def config_of(file: GgufFile) -> dict[str, Any]:
    """Returns a config for the file. Raises Unsupported unless writing that config would reproduce the file's keys."""
    refusal = Unsupported(f"the architecture {file.architecture[:80]}")
    candidates = [
        (model_type, family, architecture)
        for model_type, family in FAMILIES.items()
        for architecture in (family.gguf, *family.wrapped_gguf.values())
        if architecture and architecture.name == file.architecture
    ]
    if not candidates:
        raise refusal
    stated = _stated(file)
    for model_type, family, architecture in candidates:
        try:
            config = _config(file, gguf_settings.completed(stated), family, architecture) | {"model_type": model_type}
            described = gguf_settings.describe(config)
            changed = list(described.differences(file.keys))
            changed += [key for key, value in architecture.only.items() if stated.get(key, value) != value]
        except KeyError as error:
            refusal = Unsupported(f"a {file.architecture} without the setting {error.args[0]}")
            continue
        except (ArithmeticError, LookupError, TypeError, ValueError, Unsupported) as error:
            refusal = Unsupported(f"these settings ({first_line(error)})")
            continue
        if "window" in family.keys and gguf_settings.ignores_window(family, architecture):
            changed = [key for key in changed if key != gguf_settings.WINDOW]  # The file states a window to no effect.
        if not changed:
            _require_same_factors(file, described)
            return config
        refusal = Unsupported(f"the setting {file.architecture}.{min(changed)[:80]}")
    raise refusal


def _stated(file: GgufFile) -> Settings:
    """Returns the architecture's keys without their prefix, once their values have proved plausible."""
    prefix = f"{file.architecture}."
    if other := next((key for key in file.keys if key.startswith(OTHER_PREFIXES)), None):
        raise Unsupported(f"the setting {other[:80]}")
    stated = {key.removeprefix(prefix): value for key, value in file.keys.items() if key.startswith(prefix)}
    for key, value in stated.items():
        limit = {"block_count": len(file.tensors)}.get(key, MOST_POSITIONS if key in LENGTHS else LARGEST_SIZE)
        if type(value) is float and not math.isfinite(value):
            raise damaged(file.label, f"its key {prefix}{key[:80]} is {value}")
        numbers = [x for x in (value if type(value) is list else [value]) if type(x) in (int, float)]
        if any(x < 0 or (type(x) is int and x > limit) for x in numbers) or (key in NEVER_ZERO and value == 0):
            raise Unsupported(f"a {prefix}{key[:80]} of {value!r:.40}")
    return stated


def _require_same_factors(file: GgufFile, described: gguf_settings.GgufModel) -> None:
    for name, factors in described.rope_tensors.items():
        is_there = name in file.tensors and file.tensors[name].shape == factors.shape
        if not is_there or not np.allclose(file.decode(name), factors, rtol=gguf_settings.TOLERANCE):
            raise Unsupported(f"the values of this {name}")


def _config(file: GgufFile, settings: Settings, family: Family, architecture: Architecture) -> dict[str, Any]:
    vocabulary = file.tensors["token_embd.weight"].shape[0]
    config: dict[str, Any] = {}
    for bias, tensor in zip(family.biases, BIASES, strict=True):
        if isinstance(bias, str):
            config.setdefault(bias, tensor in file.tensors and bias not in architecture.lacks)
    copied = gguf_settings.copied_keys(family, architecture)
    config |= {name: settings[key] for key, name in copied.items() if key in settings or key.endswith("epsilon")}
    config |= {key: values[0] for key, values in gguf_settings.fixed_values(family, architecture).items()}
    if gguf_settings.ignores_window(family, architecture):
        config["sliding_window"] = None
    if "layer_types" in family.known_keys:
        config["layer_types"] = [FULL] * settings["block_count"]
    if "keys_are_values" in family.keys:
        values = (name.replace("attn_k.", "attn_v.") for name in file.tensors if "attn_k." in name)
        config[family.keys["keys_are_values"]] = not all(name in file.tensors for name in values)
    if "layer_vocabulary" in family.keys:
        config[family.keys["layer_vocabulary"]] = vocabulary
    config |= {"vocab_size": vocabulary, "tie_word_embeddings": "output.weight" not in file.tensors}
    config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    if not family.positions:
        config[ROPE] = _rope(file, settings, family, architecture)
    return {**config, **architecture.to_config(settings, config)}


def _rope(file: GgufFile, settings: Settings, family: Family, architecture: Architecture) -> dict[str, Any]:
    rotary = {"rope_type": "default", "rope_theta": settings["rope.freq_base"]}
    if settings["rope.scaling.type"] != "none":
        rotary |= {"rope_type": settings["rope.scaling.type"], "factor": settings["rope.scaling.factor"]}
    if gguf_settings.ORIGINAL in settings:
        rotary[rope.ORIGINAL] = settings[gguf_settings.ORIGINAL]
    if "partial_rotary_factor" in family.rope_extras:
        rotary["partial_rotary_factor"] = settings["rope.dimension_count"] / settings["attention.key_length"]
    if "proportional" in family.rope_extras:
        rotated = float((file.decode(gguf_settings.ROPE_FACTORS) == 1).mean())
        rotary |= {"rope_type": "proportional", "partial_rotary_factor": rotated}
    if gguf_settings.LONG_FACTORS in file.tensors:
        factors = {"short_factor": gguf_settings.SHORT_FACTORS, "long_factor": gguf_settings.LONG_FACTORS}
        rotary |= {key: file.decode(name).tolist() for key, name in factors.items()}
        rotary |= {"rope_type": "longrope", "attention_factor": settings["rope.scaling.attn_factor"]}
    if rotary["rope_type"] == "yarn" and not architecture.truncates_yarn:
        rotary["truncate"] = False
    if "rope.scaling.yarn_log_multiplier" in settings:
        rotary |= {"mscale": 1.0, "mscale_all_dim": settings["rope.scaling.yarn_log_multiplier"]}
    if "attention.temperature_scale" in settings:
        rotary["llama_4_scaling_beta"] = settings["attention.temperature_scale"]
    if "rope.dimension_sections" in settings:
        rotary["mrope_section"] = settings["rope.dimension_sections"][:3]
    return rotary
