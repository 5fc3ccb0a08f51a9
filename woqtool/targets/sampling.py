"""Gives a GGUF the float model's sampling settings, so that both sides of a task that generates sample alike."""

from typing import Any

from woqtool.targets.float_model import FloatTarget
from woqtool.targets.interface import GGUF_ENGINES, Target


def generation_config_for(target: Target, float_model: FloatTarget | None) -> dict[str, Any] | None:
    """Returns None for a target whose engine has a generation config already.

    A GGUF's own keys count only when there is no float model, since other programs often leave some of them out.
    """
    if target.engines is not GGUF_ENGINES:
        return None
    if float_model is not None:
        return float_model.model.assets.sampling_config()
    from woqtool.storage.gguf.summary import stated_sampling
    from woqtool.targets.gguf import GgufTarget  # The gguf package is slow to import.

    assert isinstance(target, GgufTarget)
    return stated_sampling(target.file)
