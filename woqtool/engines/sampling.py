"""Chooses the next token, as transformers' logits processors do and in their order."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.base.option import FLAG, check_options, one_of, option, real, text, texts, whole
from woqtool.base.progress import notice_once

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# woq sets these keys of a generation config itself, or they don't affect the choice of a token.
OVERRIDDEN = ("do_sample", "max_length", "max_new_tokens", "use_cache", "cache_implementation", "transformers_version")


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings of a model's generation config that woq applies, and gives notice of any others."""
    rest = [key for key, value in generation_config.items() if value and key not in (*SETTINGS, *OVERRIDDEN)]
    if ignored := [key for key in rest if not key.startswith("_") and not key.endswith("_token_id")]:
        notice_once(f"The model's generation config sets {', '.join(ignored)}, which woq doesn't apply.")
    return {key: generation_config[key] for key in SETTINGS if key in generation_config}


def is_plain(settings: Mapping[str, Any]) -> bool:
    """Whether `Sampling` covers these keywords of transformers' `generate`."""
    return all(key in (*SETTINGS, "do_sample") or (key, value) == ("num_beams", 1) for key, value in settings.items())


def not_finite() -> InputError:
    return InputError("The model's output is NaN or infinite. Find the layer with `woq diagnose`.")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0

    @classmethod
    def from_transformers(cls, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> "Sampling":
        """Reads the keywords of transformers' `generate`. `defaults` are those of the model's generation config."""
        for key, value in settings.items():
            if not is_plain({key: value}):
                raise InputError(f"Only the torch engine can generate with {key}. Use --engine torch.")
        given = {key: value for key, value in {**defaults, **settings}.items() if value is not None}
        penalty = given.get("repetition_penalty", 1.0)
        if not settings.get("do_sample"):
            return cls(repetition_penalty=penalty)
        top_k = max(given.get("top_k", 50), 0)
        return cls(given.get("temperature", 1.0), top_k, given.get("top_p", 1.0), penalty, given.get("min_p", 0.0))

    @classmethod
    def of_model(cls, generation_config: Mapping[str, Any]) -> "Sampling":
        """Returns the sampling that transformers would use for this model if it were given no settings."""
        asked = {"do_sample": generation_config.get("do_sample")}
        return cls.from_transformers(asked, sampling_defaults(generation_config))

    def to_transformers(self) -> dict[str, Any]:
        """Returns keywords for transformers' `generate`. All are stated, so that no generation config changes them."""
        limits = {"top_k": self.top_k or 0, "top_p": self.top_p, "min_p": self.min_p}
        drawn = {"temperature": self.temperature, **limits} if self.temperature else {}
        return {"do_sample": bool(drawn), "repetition_penalty": self.repetition_penalty, "num_beams": 1} | drawn

    def choose(self, logits: NDArray[np.float32], seen: Collection[int], random: np.random.Generator) -> int:
        """Returns the next token, and may overwrite `logits`. The repetition penalty applies to the `seen` tokens."""
        if self.repetition_penalty != 1:
            repeated = np.unique(list(seen))
            logits[repeated] *= np.where(logits[repeated] > 0, 1 / self.repetition_penalty, self.repetition_penalty)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise not_finite()
        if self.temperature == 0:
            return best
        if not self.top_k and self.top_p == 1 and not self.min_p:
            return _draw(logits, best, self.temperature, random.random())
        tokens = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens] - logits[best]).astype(np.float64) / self.temperature)
        if self.top_p < 1:
            mass = self.top_p * weights.sum()
            # Tokens below this hold less than 1 - top_p between them, and need no sorting.
            likely = np.flatnonzero(weights >= (weights.sum() - mass) / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(np.cumsum(weights[order]), mass) + 1]
            tokens, weights = tokens[kept], weights[kept]
        running = np.cumsum(np.where(weights >= self.min_p, weights, 0))  # The likeliest token's weight is 1.
        return int(tokens[np.searchsorted(running, random.random() * running[-1], side="right")])


@dataclass(frozen=True)
class GenerationOptions:
    chat: bool = option(False, FLAG, "Put the prompt in the model's chat template.")
    system: str | None = option(None, text("TEXT"), "A system message, with --chat.")
    max_new_tokens: int = option(128, whole(most=2**23), "Stop after this many.")
    stop: str | Sequence[str] | None = option(None, texts("TEXT"), "Stop before this text.")
    temperature: float = option(0.0, real(0, metavar="T"), "0 always takes the likeliest token.")
    top_k: int | None = option(None, whole(least=0), "Sample from the N likeliest tokens.")
    top_p: float = option(1.0, real(0, 1, "P"), "Sample from the likeliest tokens that add up to P.")
    seed: int | None = option(None, whole(0, 2**63 - 1), "By default a new one, which is printed.")
    min_p: float = option(0.0, real(0, 1, "P"), "Sample from tokens at least P times as likely as the likeliest.")
    repetition_penalty: float = option(1.0, real(0.01, 100), "Above 1, tokens that have occurred become less likely.")
    thinking: str | None = option(None, one_of(("on", "off")), "The chat template's switch for reasoning.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.top_p == 0:
            raise InputError("--top-p must be above 0.")

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p, self.repetition_penalty, self.min_p)

    def require_chat_where_needed(self, is_chat: bool) -> None:
        for flag, value in (("--system", self.system), ("--thinking", self.thinking)):
            if value is not None and not is_chat:
                raise InputError(f"{flag} is part of a chat. Add --chat.")


def _draw(logits: NDArray[np.float32], best: int, temperature: float, share: float) -> int:
    """Samples from the whole vocabulary, at the quantile `share`. A run of tokens is picked first and then a token
    within the run, so that no cumulative sum is long."""
    run = 256
    logits -= logits[best]
    with np.errstate(over="ignore"):
        weights = np.exp(logits if temperature == 1 else logits / np.float64(temperature))
    runs = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), run)), dtype=np.float64)
    index = int(np.searchsorted(runs, share * runs[-1], side="right"))
    before = runs[index - 1] if index else 0
    running = np.cumsum(weights[index * run : (index + 1) * run], dtype=np.float64)
    place = (share * runs[-1] - before) / (runs[index] - before) * running[-1]
    return index * run + int(np.searchsorted(running, place, side="right"))
