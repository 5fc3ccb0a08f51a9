"""What woq needs of a tokenizer, whichever library implements it, and the encoding of prompts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from woqtool.base.errors import InputError

Tokens = Sequence[int]
MOST_PADDING = 256  # the most unused rows that another program may drop from the end of an embedding
MAX_PROMPT_CHARACTERS = 10_000_000
LONG_PROMPT_CHARACTERS = 100_000  # A longer prompt is first tokenized only as far as the context reaches.


class Tokenizer(Protocol):
    """The part of transformers' tokenizers that woq uses."""

    @property
    def bos_token_id(self) -> int | None: ...
    @property
    def eos_token_id(self) -> int | None: ...
    @property
    def chat_template(self) -> Any: ...
    @property
    def special_tokens_map(self) -> Mapping[str, Any]: ...

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...
    def decode(self, token_ids: Tokens, skip_special_tokens: bool = False) -> str: ...


def backend_of(tokenizer: Tokenizer) -> Any:
    """Returns the underlying `tokenizers.Tokenizer`, or None for a tokenizer that transformers implements in Python."""
    found = getattr(tokenizer, "backend_tokenizer", None) or getattr(tokenizer, "backend", None)
    return None if isinstance(found, str) else found


def added_tokens(tokenizer: Tokenizer) -> dict[int, Any]:
    """Returns each `tokenizers.AddedToken` by its id."""
    backend = backend_of(tokenizer)
    return backend.get_added_tokens_decoder() if backend else getattr(tokenizer, "added_tokens_decoder", {})


def stop_tokens(configured: int | list[int] | None, tokenizer: Tokenizer) -> frozenset[int]:
    """Returns the tokens that end an answer: the generation config's `eos_token_id`, and the tokenizer's EOS."""
    tokens = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return frozenset(token for token in tokens if token is not None)


def require_known(token: int, vocabulary: int, label: str) -> None:
    if token >= vocabulary:
        raise InputError(
            f"The tokenizer of {label} gave token {token}, and the model has only {vocabulary}. "
            "Check that they belong together."
        )


def added_prefix(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that a tokenizer puts before every text, usually BOS or nothing. They affect scores."""
    plain, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return full[: full.index(plain[0])] if plain and plain[0] in full else []


def leading_tokens(text: str, tokenizer: Tokenizer, count: int) -> list[int]:
    """Returns a text's first `count` tokens. It tokenizes only a prefix, long enough that the cut can't change them."""
    characters = 8 * count + 1000
    while True:
        tokens = tokenizer.encode(text[:characters], add_special_tokens=False)
        if characters >= len(text) or len(tokens) > count + 100:
            return tokens[:count]
        characters *= 2


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encodes a text with its special tokens, but adds no second BOS where a chat template has written one."""
    prefix, tokens = added_prefix(tokenizer), tokenizer.encode(text, add_special_tokens=False)
    return tokens if prefix and set(prefix) <= set(tokens[: len(prefix) + 1]) else tokenizer.encode(text)


class TooLong(InputError):
    """A prompt that doesn't fit in the context, or that is over a limit on its size."""


def prompt_tokens(tokenizer: Tokenizer, text: str, add_special_tokens: bool, context: int | None) -> list[int]:
    """Encodes a prompt. Raises InputError if it is empty, isn't valid Unicode, or is too long."""
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise TooLong(f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError("The prompt is not valid UTF-8. Save it as UTF-8.")
    if context and len(text) > LONG_PROMPT_CHARACTERS and len(leading_tokens(text, tokenizer, context + 1)) > context:
        raise TooLong(f"The prompt has more tokens than the context holds, {context}. Shorten it.")
    tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if not tokens:
        raise InputError("The prompt is empty, and this model has no token to start from. Give some text.")
    require_room(tokens, context)
    return tokens


def require_room(tokens: Tokens, context: int | None) -> None:
    if context and len(tokens) > context:
        raise TooLong(f"The prompt has {len(tokens)} tokens, and the context holds {context}. Shorten it.")
