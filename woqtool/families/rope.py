"""Rotary position embeddings: the frequency of each pair of a head's dimensions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from woqtool.base.errors import Unsupported

ORIGINAL = "original_max_position_embeddings"


class Table(NamedTuple):
    frequencies: tuple[float, ...]  # in radians per position
    gain: float  # multiplies queries and keys
    # LongRoPE uses these frequencies for a sequence that is longer than `original`.
    long_frequencies: tuple[float, ...] = ()
    original: int = 0  # the context at which the model was first trained
    temperature: float = 0  # queries are multiplied by 1 + temperature * ln(1 + position // original)


def table(rope: Mapping[str, Any], head_size: int, limit: int) -> Table:
    """`rope` is a config's RoPE parameters, and `limit` is the model's context length."""
    size = int(head_size * rope.get("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_size:
        raise Unsupported(f"RoPE over {size} dimensions")
    plain = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    if rope.get("rope_type") == "proportional":  # the slowest frequencies of the whole head are zero
        whole = frequencies(plain, head_size)[0]
        return Table(tuple(f * (place < size // 2) for place, f in enumerate(whole)), 1)
    if rope.get("rope_type") == "longrope":
        unscaled = np.array(frequencies(plain, size)[0], np.float32)
        short, long = (tuple((unscaled / np.float32(rope[key])).tolist()) for key in ("short_factor", "long_factor"))
        return Table(short, longrope_gain(rope, limit), long, rope[ORIGINAL])
    found, gain = frequencies(rope, size)
    return Table(tuple(found), gain, (), rope.get(ORIGINAL, 0), rope.get("llama_4_scaling_beta") or 0)


def longrope_gain(rope: Mapping[str, Any], limit: int) -> float:
    factor = max(rope.get("factor") or limit / rope[ORIGINAL], 1)
    return rope.get("attention_factor") or math.sqrt(1 + math.log(factor) / math.log(rope[ORIGINAL]))


def context(rope: object, stated: int) -> int:
    """Returns the context that RoPE scaling reaches. A config with YaRN often still states the unscaled context."""
    match rope:
        case {"rope_type": "yarn", "factor": int(factor) | float(factor), "original_max_position_embeddings": int(n)}:
            return max(stated, int(factor * n))
    return stated


def frequencies(rope: Mapping[str, Any], head_size: int) -> tuple[list[float], float]:
    """Returns the frequencies, in radians per position, and the gain that YaRN applies to queries and keys."""
    kind = rope.get("rope_type")
    if kind not in ("default", "linear", "llama3", "yarn"):
        raise Unsupported(f"RoPE scaling of the type {kind}")
    # Values are rounded to fp32 where transformers rounds. The power is in fp64, as NumPy's fp32 power differs by CPU.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    plain = 1 / np.array([math.pow(rope["rope_theta"], exponent) for exponent in exponents], np.float32)
    if kind == "default":
        return plain.tolist(), 1.0
    # `slowed` interpolates each frequency between its trained value (0) and that value divided by the factor (1).
    gain, slowed = 1.0, np.ones(len(plain))
    if kind == "llama3":
        turns = rope[ORIGINAL] * plain / (2 * math.pi)
        slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    elif kind == "yarn":  # Peng et al. 2023
        first, last = (
            head_size * math.log(rope[ORIGINAL] / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        slowed = (np.arange(len(plain)) - first) / (last - first or 0.001)
        growth = 0.1 * math.log(max(rope["factor"], 1))
        above, below = rope.get("mscale"), rope.get("mscale_all_dim")
        usual = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
        gain = rope.get("attention_factor") or usual
    slowed = np.clip(slowed, 0, 1)
    return (plain * (1 - slowed + slowed / rope["factor"])).tolist(), gain
