"""Gives a GGUF the float model's sampling settings, so that both sides of a task that generates sample alike."""

from typing import Any

from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import Target


def generation_config_for(target: Target, float_model: FloatTarget | None) -> dict[str, Any] | None:
    return target.generation_config(float_model)
