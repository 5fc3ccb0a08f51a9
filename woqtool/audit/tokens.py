"""The short text on which an engine is compared with torch, first as a prompt and then a token at a time."""

import math
from typing import Any

import numpy as np

from woqtool.evaluation.fidelity import default_text, make_windows
from woqtool.quant.grid import Floats
from woqtool.sources.source import SourceModel

TOKENS = 160  # enough to span more than one of attention's chunks of keys
DECODED = 8  # The last tokens go one at a time, as in generation.


def sample_tokens(source: SourceModel, context: int | None) -> list[int]:
    return make_windows(default_text(), source.assets.tokenizer, min(TOKENS, context or TOKENS), 1)[0]


def decoded_count(tokens: list[int]) -> int:
    return min(DECODED, len(tokens) // 2)


def token_error(actual: Floats, expected: Floats, singles: int = DECODED, average: Any = np.mean) -> float:
    """Returns the average relative error of the prompt's tokens or of the last `singles`, whichever is worse."""
    errors = np.linalg.norm(actual - expected, axis=1) / (np.linalg.norm(expected, axis=1) + 1e-20)
    means = [float(average(part)) for part in np.split(errors, [max(len(errors) - singles, 0)]) if len(part)]
    return math.inf if any(map(math.isnan, means)) else max(means)
