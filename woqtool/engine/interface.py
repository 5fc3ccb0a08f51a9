"""What evaluation needs of a model, whichever engine runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from woqtool.engine.sampling import Sampling
from woqtool.errors import InputError

if TYPE_CHECKING:
    from woqtool.engine.kv_cache import PrefixCache

Tokens = Sequence[int]

MOST_PADDING = 256  # rows at the end of a vocabulary that no token has, and that another program may drop


class Tokenizer(Protocol):
    """The part of transformers' tokenizers that woq uses."""

    @property
    def bos_token_id(self) -> int | None: ...
    @property
    def eos_token_id(self) -> int | None: ...
    @property
    def chat_template(self) -> Any: ...

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...
    def decode(self, token_ids: Tokens, skip_special_tokens: bool = False) -> str: ...
    def apply_chat_template(self, conversation: Any, *, tokenize: bool, **options: Any) -> str: ...


def backend_of(tokenizer: Tokenizer) -> Any:
    """Returns the `tokenizers.Tokenizer` behind it, or None for one that transformers implements in Python."""
    found = getattr(tokenizer, "backend_tokenizer", None) or getattr(tokenizer, "backend", None)
    return None if isinstance(found, str) else found


def added_tokens(tokenizer: Tokenizer) -> dict[int, Any]:
    """Returns each `tokenizers.AddedToken` by its id."""
    backend = backend_of(tokenizer)
    return backend.get_added_tokens_decoder() if backend else getattr(tokenizer, "added_tokens_decoder", {})


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    # Asked after each token, with the prompt's place and its new tokens. Nothing else ends a sequence early.
    done: Callable[[int, Tokens], bool]
    sampling: Mapping[str, Any] = field(default_factory=lambda: Sampling().to_transformers())  # as in transformers
    seed: int = 0
    prefixes: "PrefixCache | None" = None  # for an engine that can go on from an earlier call's KV cache

    def random(self, place: int) -> np.random.Generator:
        """A prompt's own, so that its tokens don't depend on the rest of the batch."""
        return np.random.default_rng([self.seed, place])


class Engine(Protocol):
    """The head is a step of its own, so that logits are made only where they are scored, a few rows at a time."""

    label: str
    vocabulary: int
    max_context: int | None
    runtime: dict[str, Any]  # what to record beside a result

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def stop_tokens(self) -> frozenset[int]: ...

    def hidden(self, sequences: Sequence[Tokens], scored: Sequence[int]) -> NDArray[Any]:
        """The head's input, or what stands for it, at the last scored[i] positions of each sequence in turn."""

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]: ...

    def score(
        self, hidden: NDArray[np.float32], rows: NDArray[np.intp], tokens: NDArray[np.intp]
    ) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        """For each i: the log-probability of tokens[i] after hidden[rows[i]], and the likeliest token there."""

    def generate(self, prompts: Sequence[Tokens], decoding: Decoding) -> list[list[int]]:
        """The new tokens of each prompt."""


def greedy_tokens(engine: Engine, prompts: Sequence[Tokens], most_tokens: int) -> list[list[int]]:
    return engine.generate(prompts, Decoding(most_tokens, lambda _, tokens: tokens[-1] in engine.stop_tokens))


def to_log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """In place, and a row at a time so that each stays in the cache."""
    with np.errstate(invalid="ignore"):
        for row in logits:
            row -= row.max()
            row -= np.log(np.exp(row).sum())
    return logits


def score_logits(
    logits: NDArray[np.float32], rows: NDArray[np.intp], tokens: NDArray[np.intp]
) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
    """`Engine.score`, on the host. Overwrites `logits`."""
    best = logits.argmax(axis=1)
    return to_log_probabilities(logits)[rows, tokens], best[rows]


def stop_tokens(configured: int | list[int] | None, tokenizer: Tokenizer) -> frozenset[int]:
    """The generation config's, and the tokenizer's EOS."""
    tokens = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return frozenset(token for token in tokens if token is not None)


def require_known(token: int, vocabulary: int, label: str) -> None:
    if token >= vocabulary:
        raise InputError(
            f"The tokenizer of {label} gave token {token}, and the model has only {vocabulary}. "
            "Check that they belong together."
        )


def added_prefix(tokenizer: Tokenizer) -> list[int]:
    """The tokens that a tokenizer puts before every text: its BOS, or none. They move scores."""
    plain, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return full[: full.index(plain[0])] if plain and plain[0] in full else []


def leading_tokens(text: str, tokenizer: Tokenizer, count: int) -> list[int]:
    """Tokenizes no more than is needed, and enough that the cut can't change what is kept."""
    characters = 8 * count + 1000
    while True:
        tokens = tokenizer.encode(text[:characters], add_special_tokens=False)
        if characters >= len(text) or len(tokens) > count + 100:
            return tokens[:count]
        characters *= 2


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """With one BOS, also where a chat template has written it already."""
    prefix, tokens = added_prefix(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    return tokens if prefix and set(prefix) <= set(tokens[: len(prefix) + 1]) else tokenizer.encode(text)
