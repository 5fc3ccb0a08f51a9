"""The config that says to transformers what a GGUF's keys say to llama.cpp."""

import json
from typing import Any

from woqtool.base.errors import InputError, Unsupported, first_line
from woqtool.families import rope
from woqtool.families.architectures import ARCHITECTURES, FULL, SLIDING, Architecture, Settings
from woqtool.families.config_keys import ROPE
from woqtool.locations.model_files import CONFIG
from woqtool.sources.assets import Assets
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.settings import LONG_FACTORS, ORIGINAL, ROPE_FACTORS, SHORT_FACTORS, completed, describe

# Keys of a config that only a tensor's presence tells.
BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}


def assets_of(file: GgufFile) -> Assets:
    """Raises Unsupported unless writing that config would give the file's keys again."""
    prefix, refusal = f"{file.architecture}.", Unsupported(f"the architecture {file.architecture}")
    settings = completed({key.removeprefix(prefix): x for key, x in file.keys.items() if key.startswith(prefix)})
    for kind, architecture in ARCHITECTURES.items():
        if architecture.name != file.architecture:
            continue
        try:
            config = _config(file, settings, architecture) | {"model_type": architecture.model_type or kind}
            assets = Assets({CONFIG: json.dumps(config).encode()}, file.label)
            changed = describe(assets.resolved_config).differences(file.keys)
        except (ArithmeticError, LookupError, TypeError, ValueError, InputError, Unsupported) as error:
            refusal = Unsupported(f"these settings ({first_line(error)})")
            continue
        if architecture.name == "phi3":  # llama.cpp ignores its window
            changed.pop("attention.sliding_window", None)
        if not changed:
            return assets
        refusal = Unsupported(f"the setting {prefix}{min(changed)}")
    raise refusal


def _config(file: GgufFile, settings: Settings, architecture: Architecture) -> dict[str, Any]:
    vocabulary = file.tensors["token_embd.weight"].shape[0]
    config = {theirs: settings[key] for key, theirs in architecture.keys.items() if key in settings}
    config |= {key: values[0] for key, values in architecture.fixed.items()}
    config |= {key: tensor in file.tensors for key, tensor in BIASES.items() if key in architecture.also_known}
    config |= {"sliding_window": None} if "sliding_window" in architecture.also_known else {}
    if "attention_k_eq_v" in architecture.also_known:
        has_keys = (name.replace("attn_k.", "attn_v.") for name in file.tensors if "attn_k." in name)
        config["attention_k_eq_v"] = not all(name in file.tensors for name in has_keys)
        config["vocab_size_per_layer_input"] = vocabulary
    config |= {"vocab_size": vocabulary, "tie_word_embeddings": "output.weight" not in file.tensors}
    config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config |= {ROPE: _rope(file, settings, architecture)} if architecture.has_rope else {}
    return config | architecture.to_config(settings)


def _rope(file: GgufFile, settings: Settings, architecture: Architecture) -> dict[str, Any]:
    rotary = {"rope_type": "default", "rope_theta": settings["rope.freq_base"]}
    if settings["rope.scaling.type"] != "none":
        rotary |= {"rope_type": settings["rope.scaling.type"], "factor": settings["rope.scaling.factor"]}
    if ORIGINAL in settings:
        rotary[rope.ORIGINAL] = settings[ORIGINAL]
    if f"{ROPE}.partial_rotary_factor" in architecture.also_known:
        rotary["partial_rotary_factor"] = settings["rope.dimension_count"] / settings["attention.key_length"]
    if f"{ROPE}.proportional" in architecture.also_known:
        rotary |= {"rope_type": "proportional", "partial_rotary_factor": float((file.decode(ROPE_FACTORS) == 1).mean())}
    if LONG_FACTORS in file.tensors:
        factors = {"short_factor": SHORT_FACTORS, "long_factor": LONG_FACTORS}
        rotary |= {key: file.decode(name).tolist() for key, name in factors.items()}
        rotary |= {"rope_type": "longrope", "attention_factor": settings["rope.scaling.attn_factor"]}
    if architecture.name == "gpt-oss" and rotary["rope_type"] == "yarn":
        rotary["truncate"] = False
    if "rope.scaling.yarn_log_multiplier" in settings:
        rotary |= {"mscale": 1.0, "mscale_all_dim": settings["rope.scaling.yarn_log_multiplier"]}
    if "attention.temperature_scale" in settings:
        rotary["llama_4_scaling_beta"] = settings["attention.temperature_scale"]
    if "rope.dimension_sections" in settings:
        rotary["mrope_section"] = settings["rope.dimension_sections"][:3]
    if "final_logit_softcapping" in architecture.keys:  # Gemma's windowed layers have a base of their own
        return {FULL: rotary, SLIDING: {"rope_type": "default", "rope_theta": settings["rope.freq_base_swa"]}}
    return rotary
