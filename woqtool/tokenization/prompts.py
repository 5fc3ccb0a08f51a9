"""Encodes a prompt, and validates it."""

import re

from woqtool.base.errors import InputError
from woqtool.tokenization.interface import Tokenizer, Tokens, leading_tokens

MAX_PROMPT_CHARACTERS = 10_000_000
LONG_PROMPT_CHARACTERS = 100_000  # A longer prompt is first tokenized only as far as the context reaches.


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
