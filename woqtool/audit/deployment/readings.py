"""What a server listed at each token that it wrote, beside what other models give for the same tokens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from woqtool.audit.deployment.probes import DEEP
from woqtool.audit.deployment.prompts import Exchange
from woqtool.base.progress import progress
from woqtool.engines.interface import Engine, to_log_probabilities
from woqtool.engines.remote.transcript import Transcript
from woqtool.evaluation.batching import by_length, logit_chunks
from woqtool.evaluation.divergence import LEAST_POOL, divergences

LEAST_LISTED = -30  # Servers may clamp a log-probability below this, or compute it from an underflowed probability.

Table = NDArray[np.float64]  # [positions, top tokens] of log-probabilities, which are NaN where no token is listed


@dataclass(frozen=True)
class Written:
    """An answer whose prompt and tokens are known. Its positions are those that have top tokens."""

    exchange: Exchange
    prompt: list[int]
    transcript: Transcript

    @property
    def positions(self) -> list[int]:
        return [place for place, top in enumerate(self.transcript.tops) if top]

    def listed(self) -> tuple[NDArray[np.intp], Table]:
        """Returns the top tokens and their log-probabilities, as tables of one width."""
        tops = [self.transcript.tops[place] for place in self.positions]
        tokens = np.zeros((len(tops), max(map(len, tops), default=1)), np.intp)
        values = np.full(tokens.shape, np.nan)
        for row, top in enumerate(tops):
            tokens[row, : len(top)], values[row, : len(top)] = list(top), list(top.values())
        return tokens, np.where(values > LEAST_LISTED, values, np.nan)


@dataclass(frozen=True)
class Reading:
    """A model's log-probabilities on one answer."""

    table: Table  # for the server's top tokens
    stop_probability: float  # that a stop token follows the answer


class _OneDnnProducts(TorchFunctionMode):
    """Sends fp32 matrix products to torch's oneDNN, which on AMD's CPUs is up to twice as fast as its default, MKL."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = func is functional.linear and type(args[1]) in (torch.Tensor, torch.nn.Parameter)
        if is_plain and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available():
            return func(args[0].to_mkldnn(), *args[1:], **kwargs or {}).to_dense()
        return func(*args, **kwargs or {})


def read(title: str, engine: Engine, answers: Sequence[Written], stops: Collection[int]) -> list[Reading]:
    sequences = [answer.prompt + answer.transcript.tokens for answer in answers]
    deep = [index for index, answer in enumerate(answers) if answer.exchange.probe.kind == DEEP]
    others = [index for index in range(len(answers)) if index not in deep]
    batches = [[others[place] for place in batch] for batch in by_length([len(sequences[x]) for x in others], None)]
    # In one batch, the text that the long prompts share is read only once.
    batches += [sorted(deep, key=lambda index: -len(sequences[index]))] if deep else []
    readings = {}
    with progress(title, sum(map(len, sequences))) as advance, _OneDnnProducts():
        for batch in batches:
            counts = [len(answers[index].transcript.tokens) + 1 for index in batch]
            hidden = engine.hidden([sequences[index] for index in batch], counts)
            rows = (
                row for chunk in logit_chunks(len(hidden), engine.vocabulary) for row in engine.logits(hidden[chunk])
            )
            for index, count in zip(batch, counts, strict=True):
                values = to_log_probabilities(np.stack([next(rows) for _ in range(count)]))
                tokens, listed = answers[index].listed()
                table = np.take_along_axis(values[answers[index].positions], tokens, axis=1)
                stop_probability = float(np.exp(values[-1, list(stops)]).sum())
                readings[index] = Reading(np.where(np.isnan(listed), np.nan, table), stop_probability)
                advance(len(sequences[index]))
    return [readings[index] for index in range(len(answers))]


def centred(difference: Table) -> Table:
    """Returns a difference of log-probabilities as one of logits, with zeros where no token is listed."""
    counts = np.maximum((~np.isnan(difference)).sum(axis=1, keepdims=True), 1)
    return np.nan_to_num(difference - np.nansum(difference, axis=1, keepdims=True) / counts)


def logit_errors(a: Table, b: Table) -> NDArray[np.float64]:
    """Returns the root mean square difference between two models' logits, at each position. Unlike a KL, it is as
    large where the next token is certain as where it is not, so a few tokens give a steady mean."""
    return np.sqrt((centred(a - b) ** 2).sum(axis=1) / np.maximum((~np.isnan(a - b)).sum(axis=1) - 1, 1))


def pooled_kl(model: Table, reference: Table) -> NDArray[np.float64]:
    """Returns KL(reference || model) at each position, over the listed tokens and one pool of all the others."""

    def with_pool(table: Table) -> NDArray[np.float32]:
        pool = np.maximum(1 - np.nansum(np.exp(table), axis=1, keepdims=True), LEAST_POOL)
        return np.hstack([np.nan_to_num(table, nan=-np.inf, neginf=-np.inf), np.log(pool)]).astype(np.float32)

    return divergences(with_pool(model), with_pool(reference))
