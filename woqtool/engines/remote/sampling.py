"""States sampling settings to a server so that none of its own defaults apply, and it samples as transformers does."""

from collections.abc import Iterator
from typing import Any

from woqtool.engines.sampling import Sampling

# These are llama-server's names for transformers' steps, in transformers' order. Any sampler that isn't listed is off.
LLAMA_SERVER_STEPS = ("penalties", "temperature", "top_k", "top_p", "min_p")


def request_fields(sampling: Sampling, context: int) -> Iterator[dict[str, Any]]:
    """Yields ways to state the settings, the fullest first, since some servers refuse a field that they don't know.

    `context` is the number of tokens that a repetition penalty must reach back over.
    """
    openai = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    openai |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
    vllm = {"top_k": sampling.top_k or 0, "min_p": sampling.min_p, "repetition_penalty": sampling.repetition_penalty}
    llama_server = {"repeat_penalty": sampling.repetition_penalty, "repeat_last_n": context}
    yield openai | vllm | llama_server | {"samplers": LLAMA_SERVER_STEPS, "dynatemp_range": 0.0, "mirostat": 0}
    yield openai | vllm
    is_truncated = sampling.temperature and (sampling.top_k or sampling.min_p)
    if sampling.repetition_penalty == 1 and not is_truncated:
        yield openai
