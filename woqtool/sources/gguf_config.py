"""Relates a GGUF to a transformers model: the config that its keys describe, and the places of the model's tensors."""

import json
from collections.abc import Iterator
from typing import Any

from woqtool.base.errors import InputError, Unsupported, first_line
from woqtool.families import rope
from woqtool.families.config_keys import ROPE
from woqtool.families.row import Architecture, Family, Settings
from woqtool.families.table import FAMILIES
from woqtool.locations.model_files import CONFIG
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.settings import (
    LONG_FACTORS,
    ORIGINAL,
    ROPE_FACTORS,
    SHORT_FACTORS,
    WINDOW,
    completed,
    copied_keys,
    describe,
    fixed_values,
    ignores_window,
)

# No GGUF key says whether linears have biases. These tensors show it, in the order of a family's `biases`.
BIASES = ("blk.0.attn_q.bias", "blk.0.attn_output.bias", "blk.0.ffn_up.bias")


def source_places(source: SourceModel) -> list[Place]:
    shapes = {name: source.structure.shapes[name] for name in source.structure.stored_name.values()}
    return places(describe(source.assets.resolved_config), shapes)


def assets_of(file: GgufFile) -> Assets:
    """Returns a config for the file. Raises Unsupported unless writing that config would reproduce the file's keys."""
    prefix = f"{file.architecture}."
    settings = completed({key.removeprefix(prefix): x for key, x in file.keys.items() if key.startswith(prefix)})
    refusal = Unsupported(f"the architecture {file.architecture}")
    for model_type, family, architecture in _families_named(file.architecture):
        try:
            config = _config(file, settings, family, architecture) | {"model_type": model_type}
            assets = Assets({CONFIG: json.dumps(config).encode()}, file.label)
            changed = describe(assets.resolved_config).differences(file.keys)
        except (ArithmeticError, LookupError, TypeError, ValueError, InputError, Unsupported) as error:
            refusal = Unsupported(f"these settings ({first_line(error)})")
            continue
        if "window" in family.keys and ignores_window(family, architecture):  # the file states a window to no effect
            changed.pop(WINDOW, None)
        if not changed:
            return assets
        refusal = Unsupported(f"the setting {prefix}{min(changed)}")
    raise refusal


def _families_named(name: str) -> Iterator[tuple[str, Family, Architecture]]:
    """Yields each model type that a GGUF of this architecture may hold, with its row."""
    for model_type, family in FAMILIES.items():
        for architecture in (family.gguf, *family.wrapped_gguf.values()):
            if architecture and architecture.name == name:
                yield model_type, family, architecture


def _config(file: GgufFile, settings: Settings, family: Family, architecture: Architecture) -> dict[str, Any]:
    vocabulary = file.tensors["token_embd.weight"].shape[0]
    config: dict[str, Any] = {}
    for bias, tensor in zip(family.biases, BIASES, strict=True):
        if isinstance(bias, str) and bias not in architecture.lacks:
            config.setdefault(bias, tensor in file.tensors)
    config |= {name: settings[key] for key, name in copied_keys(family, architecture).items() if key in settings}
    config |= {key: values[0] for key, values in fixed_values(family, architecture).items()}
    if ignores_window(family, architecture):
        config["sliding_window"] = None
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
    if ORIGINAL in settings:
        rotary[rope.ORIGINAL] = settings[ORIGINAL]
    if "partial_rotary_factor" in family.rope_extras:
        rotary["partial_rotary_factor"] = settings["rope.dimension_count"] / settings["attention.key_length"]
    if "proportional" in family.rope_extras:
        rotary |= {"rope_type": "proportional", "partial_rotary_factor": float((file.decode(ROPE_FACTORS) == 1).mean())}
    if LONG_FACTORS in file.tensors:
        factors = {"short_factor": SHORT_FACTORS, "long_factor": LONG_FACTORS}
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
