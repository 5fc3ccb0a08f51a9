"""An engine that sends token ids to a server, and reads the log-probabilities of those prompts from its replies."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError
from woqtool.engines.interface import Decoding, Indices, OutsideEngine, spans
from woqtool.engines.remote.chat import GREETING, LEAST_TOP, TOP_COUNTS, ChatServer
from woqtool.engines.remote.client import AT_ONCE, Refused, concurrently
from woqtool.engines.sampling import Sampling, sampling_defaults
from woqtool.tokenization.interface import Tokenizer, Tokens

AS_ID = "token_id:"
SAMPLE = GREETING[0]["content"]
LONGEST_WINDOW = 2**17  # tokens that a repetition penalty looks back over, if the model states no context length
SPARE_TOKENS = 2  # The context must also hold the token after the last scored position, and one generated token.
# These are llama-server's names for transformers' steps, in transformers' order. Any sampler that isn't listed is off.
LLAMA_SERVER_STEPS = ("penalties", "temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Prediction:
    """The server's log-probabilities for the next token, at one position of a prompt."""

    name: str  # the prompt's next token, as the server spells it
    log_probability: float
    top: dict[str, float]


class RemoteEngine(OutsideEngine):
    """A served model. It uses the float model's tokenizer and sampling settings, and the shorter of the float model's
    and the server's context lengths."""

    def __init__(
        self,
        server: ChatServer,
        tokenizer: Tokenizer,
        vocabulary: int,
        context: int | None,
        stop_tokens: frozenset[int],
        generation_config: Mapping[str, Any],
    ) -> None:
        self.label, self.tokenizer, self.vocabulary, self.stop_tokens = server.label, tokenizer, vocabulary, stop_tokens
        self.server, self._client, self._generation_config = server, server.client, generation_config
        self._name, stated = server.description.name, server.description.max_model_len
        limits = [limit for limit in (context, stated) if type(limit) is int and limit > 2 * SPARE_TOKENS]
        self.max_context = min(limits) - SPARE_TOKENS if limits else None
        self._sample = tokenizer.encode(SAMPLE)[: self.max_context]
        self._predictions = lru_cache(2 * AT_ONCE)(self._predict)
        self._options: dict[str, Any] = {}
        self._sampling_fields = lru_cache(self._accepted_fields)
        self._fingerprint: str | None = None
        self._why_no_scores = self._negotiate()
        self.runtime = server.description.runtime(self._client, self._fingerprint)
        self.runtime["top_logprobs"] = None if self._why_no_scores else self._options["logprobs"]

    @property
    def scores_prompts(self) -> bool:
        """Whether the server gives the log-probabilities of a prompt, and not only of the tokens that it writes."""
        return not self._why_no_scores

    def require_scores(self, task: str, by_token: bool) -> None:
        """Raises if the server can't score a task. `by_token` is whether the task needs the ids of the top tokens."""
        if self._why_no_scores:
            raise InputError(
                f"{task} needs the log-probabilities of a prompt, and {self.label} {self._why_no_scores}. Use "
                "chat_fidelity, long_fidelity or a task that generates, or score the server's file itself."
            )
        named = [self._token(prediction.name) for prediction in self._predictions(tuple(self._sample))]
        if by_token and self._options["logprobs"] < LEAST_TOP:
            raise InputError(f"{task} needs a server's top {LEAST_TOP} tokens or more, and {self.label} gives one.")
        if by_token and named != self._sample[1:]:
            raise InputError(f"{self.label} names tokens otherwise than the float model, so {task} can't compare them.")

    def logits(self, hidden: NDArray[Any]) -> NDArray[np.float32]:
        """Returns log-probabilities, which are minus infinity for all but the server's top tokens."""
        wanted = list(spans(hidden))
        found = concurrently(self._predictions, [(*tokens, tokens[-1]) for tokens, _ in wanted])
        predictions = [own[position] for own, (_, rows) in zip(found, wanted, strict=True) for position in rows]
        out = np.full((len(hidden), self.vocabulary), -np.inf, np.float32)
        for row, prediction in zip(out, predictions, strict=True):
            for name, value in prediction.top.items():
                if (token := self._token(name)) is not None:
                    row[token] = value
        return out

    def score(self, hidden: NDArray[Any], rows: Indices, tokens: Indices) -> tuple[NDArray[np.float32], Indices]:
        """Implements `Engine.score`, except that the likeliest token is given as -1 wherever it isn't tokens[i]."""
        asked = [(*hidden[row], token) for row, token in zip(rows.tolist(), tokens.tolist(), strict=True)]
        ends = {sequence: token for sequence, position, token in asked if position == len(sequence) - 1}
        prompts = [
            (*sequence, ends.get(sequence, token))
            if sequence[position + 1 : position + 2] == (token,)
            else (*sequence[: position + 1], token)
            for sequence, position, token in asked
        ]
        distinct = list(dict.fromkeys(prompts))
        found = dict(zip(distinct, concurrently(self._predictions, distinct), strict=True))
        chosen = [found[prompt][position] for prompt, (_, position, _) in zip(prompts, asked, strict=True)]
        is_best = [one.log_probability >= max(one.top.values()) for one in chosen]
        return np.array([one.log_probability for one in chosen], np.float32), np.where(is_best, tokens, -1)

    def generate(self, prompts: Sequence[Tokens], decoding: Decoding) -> list[list[int]]:
        sampling = Sampling.from_transformers(decoding.sampling, sampling_defaults(self._generation_config))
        options = {"max_tokens": decoding.max_new_tokens} | self._sampling_fields(sampling)

        def write(place: int) -> list[int]:
            seed = int(decoding.random(place).integers(2**31))
            body = {"model": self._name, "prompt": list(prompts[place]), "seed": seed, **options}
            text = self._client.ask("/completions", body, lambda reply: _text(reply["choices"][0]["text"]))
            tokens = self.tokenizer.encode(self._client.without_key(text), add_special_tokens=False)
            ends = (count for count in range(1, len(tokens)) if decoding.done(place, tokens[:count]))
            return tokens[: next(ends, None)]

        return list(concurrently(write, range(len(prompts))))

    def _accepted_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Returns the fullest set of request fields for these sampling settings that the server accepts."""
        probe = {"model": self._name, "prompt": self._sample, "max_tokens": 1}
        for fields in _request_fields(sampling, self.max_context or LONGEST_WINDOW):
            try:
                self._client.ask("/completions", probe | fields, dict)
                return fields
            except Refused as error:
                cause = error.cause
        raise InputError(
            f"{self.label} refuses to generate from token ids with the float model's sampling settings ({cause}). "
            "Score the server's file itself, or serve it with llama-server or vLLM."
        )

    def _negotiate(self) -> str | None:
        """Finds the most top tokens that the server gives. Returns the reason if it gives no scores, and else None."""
        for count, extra in itertools.product(TOP_COUNTS, ({"return_tokens_as_token_ids": True}, {})):
            self._options = {"logprobs": count} | extra
            try:
                given = self._client.ask("/completions", self._request(self._sample), self._read_first)
                return None if given >= len(self._sample) else "gives none"
            except Refused as error:
                cause = error.cause
        return f"refuses to give them for token ids ({cause})"

    def _read_first(self, reply: Mapping[str, Any]) -> int:
        self._fingerprint = str(reply.get("system_fingerprint") or "") or None
        return len((reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or ())

    def _request(self, prompt: Tokens) -> dict[str, Any]:
        asked = {"model": self._name, "prompt": list(prompt), "echo": True, "max_tokens": 1, "temperature": 0}
        return asked | self._options

    def _predict(self, prompt: tuple[int, ...]) -> list[Prediction]:
        """Returns the server's prediction after each token of the prompt but the last."""
        return self._client.ask("/completions", self._request(prompt), partial(_read_predictions, len(prompt)))

    def _token(self, name: str) -> int | None:
        if name.startswith(AS_ID) and (number := name.removeprefix(AS_ID)).isdecimal():
            return int(number) if int(number) < self.vocabulary else None
        return self._tokens_by_text.get(name)

    @cached_property
    def _tokens_by_text(self) -> dict[str, int]:
        """Maps a text to its token, where only one token has that text. Each token is decoded after a fixed one, since
        a tokenizer may drop a leading space."""
        lead = self._sample[-1:]
        start = len(self.tokenizer.decode(lead))
        texts = [self.tokenizer.decode([*lead, token])[start:] for token in range(self.vocabulary)]
        counts = Counter(texts)
        return {text: token for token, text in enumerate(texts) if counts[text] == 1}


def _request_fields(sampling: Sampling, window: int) -> Iterator[dict[str, Any]]:
    """Yields ways to make a server sample as transformers does, with none of its own defaults. The fullest comes first,
    since some servers refuse unknown fields. A repetition penalty must reach back over `window` tokens."""
    openai = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    openai |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
    vllm = {"top_k": sampling.top_k or 0, "min_p": sampling.min_p, "repetition_penalty": sampling.repetition_penalty}
    llama_server = {"repeat_penalty": sampling.repetition_penalty, "repeat_last_n": window}
    yield openai | vllm | llama_server | {"samplers": LLAMA_SERVER_STEPS, "dynatemp_range": 0.0, "mirostat": 0}
    yield openai | vllm
    is_truncated = sampling.temperature and (sampling.top_k or sampling.min_p)
    if sampling.repetition_penalty == 1 and not is_truncated:
        yield openai


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("it has no text")
    return value


def _read_predictions(length: int, reply: Mapping[str, Any]) -> list[Prediction]:
    found = reply["choices"][0]["logprobs"]
    names, values, tops = (found[key] for key in ("tokens", "token_logprobs", "top_logprobs"))
    if not length <= len(values) <= length + 1:
        raise ValueError(f"it has {len(values)} log-probabilities for {length} tokens")
    predictions = [
        Prediction(str(names[i]), float(values[i]), {name: float(value) for name, value in tops[i].items()})
        for i in range(1, length)
    ]
    for one in predictions:
        numbers = [one.log_probability, *one.top.values()]
        if not one.top or not all(number <= 1e-3 for number in numbers) or sum(map(math.exp, numbers[1:])) > 1.05:
            raise ValueError("its log-probabilities are no such numbers")
    return predictions
