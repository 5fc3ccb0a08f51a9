"""Relates a GGUF to a transformers model: the config that its keys describe, and the places of the model's tensors."""

import json
from typing import Any

from woqtool.base.errors import InputError, Unsupported, first_line
from woqtool.families import rope
from woqtool.families.config_keys import ROPE
from woqtool.families.row import Architecture, Family, Settings
from woqtool.families.table import FAMILIES
from woqtool.locations.model_files import CONFIG
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.storage.gguf import settings as gguf_settings
from woqtool.storage.gguf.names import Place, places
from woqtool.storage.gguf.reader import GgufFile

# No GGUF key says whether linears have biases. These tensors show it, in the order of a family's `biases`.
BIASES = ("blk.0.attn_q.bias", "blk.0.attn_output.bias", "blk.0.ffn_up.bias")


def source_places(source: SourceModel) -> list[Place]:
    shapes = {name: source.structure.shapes[name] for name in source.structure.stored_name.values()}
    return places(gguf_settings.describe(source.assets.resolved_config), shapes)


def assets_of(file: GgufFile) -> Assets:
    """Returns a config for the file. Raises Unsupported unless writing that config would reproduce the file's keys."""
    prefix = f"{file.architecture}."
    stated = {key.removeprefix(prefix): value for key, value in file.keys.items() if key.startswith(prefix)}
    settings = gguf_settings.completed(stated)
    refusal = Unsupported(f"the architecture {file.architecture}")
    candidates = [
        (model_type, family, architecture)
        for model_type, family in FAMILIES.items()
        for architecture in (family.gguf, *family.wrapped_gguf.values())
        if architecture and architecture.name == file.architecture
    ]
    for model_type, family, architecture in candidates:
        try:
            config = _config(file, settings, family, architecture) | {"model_type": model_type}
            assets = Assets({CONFIG: json.dumps(config).encode()}, file.label)
            changed = gguf_settings.describe(assets.resolved_config).differences(file.keys)
        except (ArithmeticError, LookupError, TypeError, ValueError, InputError, Unsupported) as error:
            refusal = Unsupported(f"these settings ({first_line(error)})")
            continue
        if "window" in family.keys and gguf_settings.ignores_window(family, architecture):
            changed.pop(gguf_settings.WINDOW, None)  # The file states a window to no effect.
        if not changed:
            return assets
        refusal = Unsupported(f"the setting {prefix}{min(changed)}")
    raise refusal


def _config(file: GgufFile, settings: Settings, family: Family, architecture: Architecture) -> dict[str, Any]:
    vocabulary = file.tensors["token_embd.weight"].shape[0]
    config: dict[str, Any] = {}
    for bias, tensor in zip(family.biases, BIASES, strict=True):
        if isinstance(bias, str) and bias not in architecture.lacks:
            config.setdefault(bias, tensor in file.tensors)
    copied = gguf_settings.copied_keys(family, architecture)
    config |= {name: settings[key] for key, name in copied.items() if key in settings}
    config |= {key: values[0] for key, values in gguf_settings.fixed_values(family, architecture).items()}
    if gguf_settings.ignores_window(family, architecture):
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
