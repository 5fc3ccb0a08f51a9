"""Reads long sequences in chunks, through a KV cache.

In one pass, a sliding window's mask or eager attention's scores would take memory in the square of the length.
"""

import inspect
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from woqtool.base.progress import progress
from woqtool.engines.torch.blocks import head_input
from woqtool.quant.grid import Floats
from woqtool.sources.tensors import to_numpy
from woqtool.tokenization.interface import Tokens

CHUNK = 1024  # in tokens


def are_long(sequences: Sequence[Tokens]) -> bool:
    """Whether a sequence is long, or the first two share a prefix that is worth reading only once."""
    return max(map(len, sequences)) > 2 * CHUNK or (len(sequences) > 1 and _shared(*sequences[:2]) >= CHUNK // 4)


def _shared(a: Tokens, b: Tokens) -> int:
    return len(list(takewhile(bool, map(eq, a, b))))


def long_hidden(model: Any, sequences: Sequence[Tokens], scored: Sequence[int]) -> Floats:
    """Implements `Engine.hidden`. A prefix that a sequence shares with the one before it is not read again."""
    if not _reads_in_chunks(model):
        passes = (head_input(model, torch.tensor([tokens]))[0] for tokens in sequences)
        return np.concatenate([to_numpy(x[len(x) - count :].clone()) for x, count in zip(passes, scored, strict=True)])
    cache = DynamicCache()  # Without a config it keeps every position, so it can be cut back to any prefix.
    rows = []
    earlier: Tokens = ()
    with progress("Reading long sequences", sum(map(len, sequences))) as advance:
        for tokens, count in zip(sequences, scored, strict=True):
            first = len(tokens) - count
            kept = _shared(earlier, tokens[:first])
            if kept < len(earlier):
                cache.crop(kept - len(earlier))
            advance(kept)
            for start in range(kept, len(tokens), CHUNK):
                states = head_input(model, torch.tensor([tokens[start : start + CHUNK]]), cache)[0]
                rows.append(to_numpy(states[max(first - start, 0) :].clone()))
                advance(len(states))
            earlier = tokens
    return np.concatenate(rows)


def _reads_in_chunks(model: Any) -> bool:
    """Whether chunks give the same result as one pass. A recurrent layer needs another kind of cache, and LongRoPE
    and dynamic RoPE choose their frequencies by the length of the pass."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None))
    return (
        "cache" in inspect.signature(model.forward).parameters
        and model.is_backend_compatible()
        and {type(layer) for layer in DynamicCache(config=config).layers} <= {DynamicLayer, DynamicSlidingWindowLayer}
        and "longrope" not in rope
        and "dynamic" not in rope
    )
