"""Errors and advice for an already quantized model that is given where woq needs a float model or a checkpoint."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.text import parse_json


def gguf_refusal(label: str) -> InputError:
    return InputError(
        f"{label} is GGUF, which woq can run, score, inspect and diagnose. To make another, give the "
        "float model that it was made from (the base model on its Hub page) to `woq quantize MODEL --gguf-type TYPE`."
    )


def take_declaration(config: dict[str, Any]) -> dict[str, Any]:
    """Removes the quantization settings from a model's config and returns them. They are empty for a float model."""
    owners = [owner for owner in (config, config.get("text_config")) if isinstance(owner, dict)]
    keys = ("quantization_config", "compression_config", "quantization")
    found = [owner.pop(key, None) for owner in owners for key in keys]
    return next((value for value in found if value and isinstance(value, dict)), {})


def _groups(declared: Mapping[str, Any]) -> list[dict[str, Any]]:
    groups = declared.get("config_groups")
    return [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []


def has_integers(declared: Mapping[str, Any]) -> bool:
    """Whether the config declares integer weights. A model in narrow floats such as FP8 counts as a float model."""
    weights = [group.get("weights") for group in _groups(declared)]
    is_compressed = declared.get("quant_method") == "compressed-tensors" and bool(weights)
    are_integers = all(type(x) is dict and x.get("type") == "int" for x in weights)
    return is_importable(declared) or (is_compressed and are_integers)


def is_importable(declared: Mapping[str, Any]) -> bool:
    """Whether `woq import` reads the format that the config declares."""
    method, groups = str(declared.get("quant_method")).lower(), _groups(declared)
    if method != "compressed-tensors":
        return method in ("gptq", "awq", "auto-round")
    formats = {group.get("format") or declared.get("format") for group in groups}
    return formats == {"pack-quantized"} and not any(group.get("input_activations") for group in groups)


def quantized_refusal(label: str, declared: Mapping[str, Any]) -> InputError:
    if is_importable(declared):
        return InputError(
            f"{label} is already quantized, as {declared['quant_method']}. To use it as it is, make a checkpoint of it "
            f"with `woq import {shlex.quote(label)}`. To quantize, give the float model that it was made from."
        )
    return InputError(
        f"{label} is already quantized, in a form that woq can't read. "
        "Give the float model that it was made from: the base model on its Hub page."
    )


def how_to_make_checkpoint(folder: Path) -> str:
    command = "quantize"
    with suppress(OSError, InputError):
        if is_importable(take_declaration(parse_json((folder / "config.json").read_bytes(), ""))):
            command = "import"
    return f"`woq {command} {shlex.quote(str(folder))}`"
