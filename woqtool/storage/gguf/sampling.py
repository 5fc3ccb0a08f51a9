"""Converts between a generation config and the keys by which a GGUF sets llama.cpp's default sampling."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from woqtool.base.text import some_of
from woqtool.storage.gguf.header import damaged

PREFIX = "general.sampling."
SUPPRESSED = "tokenizer.ggml.suppress_tokens"


class Setting(NamedTuple):
    source_key: str  # the setting's name in a generation config
    llama_cpp_default: float | None
    transformers_default: float | None = None  # None if transformers lacks the setting. Also gives the key's type.


SETTINGS = {
    "temp": Setting("temperature", 0.8, 1.0),
    "top_k": Setting("top_k", 40, 50),
    "top_p": Setting("top_p", 0.95, 1.0),
    "min_p": Setting("min_p", 0.05, 0.0),
    "penalty_repeat": Setting("repetition_penalty", 1.0, 1.0),
    "penalty_last_n": Setting("penalty_last_n", 64),
    "xtc_probability": Setting("xtc_probability", 0.0),
    "xtc_threshold": Setting("xtc_threshold", 0.1),
    "mirostat": Setting("mirostat", 0),
    "mirostat_tau": Setting("mirostat_tau", 5.0),
    "mirostat_eta": Setting("mirostat_eta", 0.1),
    "sequence": Setting("sequence", None),
}
POSITIVE = ("top_p", "penalty_repeat")
# The values at which settings of a generation config do nothing. Any other setting is idle only when it is unset.
IDLE_VALUES = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_new_tokens", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
}
# The settings that change a source's answers and that no key can hold, in the order in which a notice names them.
WITHOUT_A_KEY = (
    *("stop_strings", "bad_words_ids", "sequence_bias", "begin_suppress_tokens", "no_repeat_ngram_size"),
    *("min_new_tokens", "num_beams", "typical_p", "epsilon_cutoff", "eta_cutoff"),
)


def settings_in_effect(generation: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: generation[name] for name in names if generation.get(name) not in (None, [], IDLE_VALUES.get(name))}


def sampling_limits(generation: Mapping[str, Any]) -> list[str]:
    """Returns a notice if the source has any setting that no key can hold."""
    lost = [f"{key} of {value!r:.60}" for key, value in settings_in_effect(generation, WITHOUT_A_KEY).items() if value]
    return [f"No GGUF can hold the source's {some_of(lost)}, so llama.cpp generates without that."] if lost else []


def sampling_keys(generation: Mapping[str, Any]) -> dict[str, Any]:
    """If the model samples, unset settings get transformers' defaults wherever llama.cpp's defaults differ."""
    keys: dict[str, Any] = {}
    for name, (source_key, llama_cpp_default, default) in SETTINGS.items():
        value = generation.get(source_key)
        if default is not None and type(value) in (int, float):
            keys[PREFIX + name] = type(default)(value)  # type: ignore[arg-type]
        elif default not in (None, llama_cpp_default) and generation.get("do_sample"):
            keys[PREFIX + name] = default
    suppressed = suppressed_tokens(generation)
    return keys | ({SUPPRESSED: suppressed} if suppressed else {})


def generation_config(keys: Mapping[str, Any], label: str) -> dict[str, Any]:
    """The inverse of `sampling_keys`. A file that states any limit of its sampling samples, with llama.cpp's defaults
    for the others. A setting that transformers lacks keeps its name, so that the engine gives notice of it."""
    config: dict[str, Any] = {"suppress_tokens": keys.get(SUPPRESSED)}
    for name, (source_key, llama_cpp_default, default) in SETTINGS.items():
        value = keys.get(PREFIX + name, llama_cpp_default)
        if default is not None:
            if type(value) not in (int, float) or not math.isfinite(value) or (name in POSITIVE and value <= 0):
                raise damaged(label, f"its key {PREFIX}{name} is {value!r:.40}")
            config[source_key] = type(default)(min(value, 1) if name in ("top_p", "min_p") else value)
        elif value != llama_cpp_default:
            config[source_key] = value
    is_stated = any(PREFIX + name in keys for name in ("temp", "top_k", "top_p", "min_p"))
    if config.get("penalty_last_n") == 0:  # That turns the penalty off.
        config["repetition_penalty"] = 1.0
    if is_stated:
        return config | {"temperature": max(config["temperature"], 0.0), "do_sample": config["temperature"] > 0}
    return {key: value for key, value in config.items() if key not in ("temperature", "top_k", "top_p", "min_p")}


def suppressed_tokens(generation: Mapping[str, Any]) -> list[int]:
    listed = generation.get("suppress_tokens")
    return sorted({token for token in listed if type(token) is int}) if isinstance(listed, list) else []
