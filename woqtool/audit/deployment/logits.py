"""Compares a server's logits with those of the file's decoded weights, and finds where any excess error lies.

The server may differ by what rounding activations and the KV cache to 8 bits does to the same tokens in torch, times a
factor. The factors come from the deployments in docs/measurements.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from woqtool.audit.deployment.probes import DEEP
from woqtool.audit.deployment.readings import Table, Written, centred, logit_errors, pooled_kl
from woqtool.audit.finding import Finding
from woqtool.base.text import some_of

FACTOR = 1.5  # for the mean of a group of answers
ANSWER_FACTOR = 2.5  # for one answer, whose mean is noisier
FLOOR = 0.01  # in logits: what 16-bit attention may add
KL_FACTOR, KL_FLOOR = 10, 1e-3  # A KL grows with the square of an error, and a few tokens can dominate its mean.
LEAST_TOKENS = 8  # A group of fewer tokens is not judged.
LEAST_ANSWERS = 8  # for a standard error
GROWTH = 1.5  # An error grows with position if its ratio to rounding's is this many times larger in long prompts.
LEAST_T = 5  # the t statistic past which a server is closer to the float model than to the file


@dataclass(frozen=True)
class Compared:
    """The log-probabilities on one answer."""

    written: Written
    server: Table
    exact: Table  # by the file's decoded weights
    rounded: Table  # by the same, with rounded activations
    of_float: Table | None


@dataclass(frozen=True)
class Excess:
    error: float  # of the server's logits
    explained: float  # by rounding
    tokens: int

    @property
    def ratio(self) -> float:
        return self.error / (self.explained + FLOOR / FACTOR)

    def exceeds(self, factor: float = FACTOR) -> bool:
        return self.tokens >= LEAST_TOKENS and not self.ratio <= factor

    def __str__(self) -> str:
        return f"{self.error:.2g} from the decoded weights' logits, where rounding explains {self.explained:.2g}"


class LogitCheck:
    def __init__(self, answers: Sequence[Compared], has_experts: bool) -> None:
        """A model with experts is judged by its median token, since rounding reroutes a few tokens."""
        self._answers = [answer for answer in answers if len(answer.server)]
        self._average: Callable[[NDArray[np.float64]], np.float64] = np.median if has_experts else np.mean
        self._deep = [answer for answer in self._answers if answer.written.exchange.probe.kind == DEEP]
        self._short = [answer for answer in self._answers if answer.written.exchange.probe.kind != DEEP]
        self._alone = [answer for answer in self._short if answer.written.exchange.probe.chat.is_alone]
        self._together = [answer for answer in self._short if not answer.written.exchange.probe.chat.is_alone]

    def figures(self) -> dict[str, float | None]:
        """Returns the mean KLs over all answers, and the errors of the logits over the worst group of answers."""
        with_float = [answer for answer in self._answers if answer.of_float is not None]
        groups = [self._excess(x) for x in (self._alone, self._together, *self._by_depth())]
        worst = max((group for group in groups if group.tokens >= LEAST_TOKENS), key=lambda x: x.ratio, default=None)
        return {
            "runtime_kl": _mean([pooled_kl(x.server, x.exact) for x in self._answers]),
            "rounding_kl": _mean([pooled_kl(x.rounded, x.exact) for x in self._answers]),
            "file_kl": _mean([pooled_kl(x.exact, x.of_float) for x in with_float if x.of_float is not None]),
            "error": worst.error if worst else None,
            "explained": worst.explained if worst else None,
        }

    def findings(self) -> list[Finding]:
        """Returns one finding, with the most specific cause that the answers support, or none."""
        causes = (self._in_batches, self._in_some_prompts, self._with_position, self._everywhere, self._in_prefill)
        for cause in (self._other_file, *causes, self._in_probabilities):
            if found := cause():
                pattern, message = found
                return [Finding("model file" if pattern == "another_file" else "logits", "runtime", message, pattern)]
        return []

    def _excess(self, answers: Sequence[Compared], rows: slice = slice(None)) -> Excess:
        errors = np.concatenate([[], *(logit_errors(x.server[rows], x.exact[rows]) for x in answers)])
        explained = np.concatenate([[], *(logit_errors(x.rounded[rows], x.exact[rows]) for x in answers)])
        if not len(errors):
            return Excess(0, 0, 0)
        return Excess(float(self._average(errors)), float(self._average(explained)), len(errors))

    def _by_depth(self) -> list[list[Compared]]:
        ordered = sorted(self._deep, key=lambda answer: len(answer.written.prompt))
        return [list(group) for _, group in groupby(ordered, lambda answer: len(answer.written.prompt).bit_length())]

    def _other_file(self) -> tuple[str, str] | None:
        """A file's rounding errors are its fingerprint. A server without them holds other weights, however good."""
        answers = [(x.server, x.exact, x.of_float) for x in self._short if x.of_float is not None]
        if len(answers) < LEAST_ANSWERS:
            return None
        pairs = [(centred(server - exact), centred(of_float - exact)) for server, exact, of_float in answers]
        along = np.array([(error * loss).sum() for error, loss in pairs])
        losses = np.array([(loss**2).sum() for _, loss in pairs])
        file_error = np.concatenate([logit_errors(of_float, exact) for _, exact, of_float in answers]).mean()
        # The slope is 0 if the server has all of the file's errors, and 1 if it has none of them.
        slope = along.sum() / max(losses.sum(), 1e-30)
        stderr = np.std(along - slope * losses, ddof=1) * np.sqrt(len(along)) / max(losses.sum(), 1e-30)
        if file_error < FLOOR or not slope - LEAST_T * stderr > 0.5 or slope > 1.5:
            return None
        message = "The server's logits are closer to the float model's than to the file's: they lack this file's"
        return "another_file", f"{message} rounding errors. It holds another file of the same model."

    def _in_batches(self) -> tuple[str, str] | None:
        alone, together = self._excess(self._alone), self._excess(self._together)
        if not together.exceeds() or self._wrong(self._alone) or not alone.tokens:
            return None
        message = f"With several requests at once the server is {together}. With one at a time it is right."
        return "only_in_batch", f"{message} Serve one request at a time, or change its build."

    def _in_some_prompts(self) -> tuple[str, str] | None:
        wrong = [answer for answer in self._short if self._excess([answer]).exceeds(ANSWER_FACTOR)]
        rest = [answer for answer in self._short if all(answer is not other for other in wrong)]
        if not wrong or 2 * len(wrong) > len(self._short) or self._excess(rest).exceeds():
            return None
        lengths = sorted({len(answer.written.prompt) for answer in wrong})
        return "only_some_prompts", (
            f"For {len(wrong)} of {len(self._short)} short prompts, of {some_of(list(map(str, lengths)), 8)} tokens, "
            f"the server is {self._excess(wrong)}. For the others it is right, so suspect its prefill or its cache."
        )

    def _with_position(self) -> tuple[str, str] | None:
        short = self._excess(self._short)
        wrong = [group for group in self._by_depth() if self._wrong(group)]
        if not wrong or (short.exceeds() and self._excess(self._deep).ratio < GROWTH * short.ratio):
            return None
        first, last = (len(group[0].written.prompt) for group in (wrong[0], wrong[-1]))
        onset = f"in short prompts only {short.error:.2g}" if short.exceeds() else f"it is right before token {first:,}"
        return "grows_with_position", (
            f"After {last:,} tokens the server is {self._excess(wrong[-1])}, and {onset}. "
            "Check its RoPE settings, its sliding window, its context and its KV cache."
        )

    def _everywhere(self) -> tuple[None, str] | None:
        if not self._wrong(self._alone) and not self._wrong(self._together):
            return None
        return None, (
            f"The server is {self._excess(self._short)}, in short and single requests too. "
            "Check its file, its adapters, its KV cache's type, the settings that it overrides, and its build."
        )

    def _in_prefill(self) -> tuple[str, str] | None:
        first = self._excess([answer for answer in self._answers if answer.written.positions[0] == 0], slice(1))
        if not first.exceeds(ANSWER_FACTOR):
            return None
        return "only_first_token", f"In an answer's first token, which the prefill computes, the server is {first}."

    def _in_probabilities(self) -> tuple[None, str] | None:
        """Finds probability that is missing from the listed tokens, which their differences alone wouldn't show."""
        kls = ([pooled_kl(getattr(x, side), x.exact) for x in self._answers] for side in ("server", "rounded"))
        kl, explained = (float(self._average(np.concatenate([[0.0], *each]))) for each in kls)
        if kl <= KL_FACTOR * explained + KL_FLOOR:
            return None
        return None, f"The server's KL from the decoded weights is {kl:.2g}, where rounding explains {explained:.2g}."

    def _wrong(self, answers: Sequence[Compared]) -> bool:
        return self._excess(answers).exceeds() or any(self._excess([x]).exceeds(ANSWER_FACTOR) for x in answers)


def _mean(values: Sequence[NDArray[np.float64]]) -> float | None:
    return float(np.concatenate(values).mean()) if values else None
