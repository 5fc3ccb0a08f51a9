"""Decodes tokens one at a time, for streaming."""

from collections.abc import Sequence
from itertools import groupby

from woqtool.tokenization.interface import Tokenizer, Tokens, backend_of


def decode(tokenizer: Tokenizer, tokens: Tokens, skip_special_tokens: bool = False) -> str:
    """Decodes as the tokenizer does, but leaves an added token's text unchanged. A byte-level decoder would garble its
    accented letters, which stand for single bytes in ordinary tokens."""
    backend = backend_of(tokenizer)
    if backend is None or backend.decoder is None or backend.decoder.decode(["\xc3\xa9"]) != "\xe9":
        return tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def added_text(token: int) -> str:
        added = backend.id_to_token(token) if backend.model.id_to_token(token) is None else None
        return added if added and not added.isascii() and backend.decode([token], skip_special_tokens) else ""

    return "".join(
        text * len(list(run)) if text else tokenizer.decode(list(run), skip_special_tokens=skip_special_tokens)
        for text, run in groupby(tokens, added_text)
    )


class TextStream:
    """Releases text that ends at whole characters, and never any part of a stop string.

    A token's leading space can depend on the tokens before it, so the last released tokens are decoded again as
    context. That context must start at a whole character: in some tokenizers, one stray byte garbles its neighbours.
    """

    def __init__(self, tokenizer: Tokenizer, before: Tokens, stops: Sequence[str] = (), special: bool = False) -> None:
        """`before` are the prompt's tokens. Special tokens give text only if `special` is set."""
        self._tokenizer, self._stops, self._special = tokenizer, stops, special
        tails = (list(before[-count:]) for count in range(4, 12))
        self._context = next((tail for tail in tails if "\ufffd" not in self._decode(tail)), [])
        self._pending: list[int] = []
        self._held = ""  # text that may turn out to be the start of a stop string
        self.text = ""  # all the text released so far
        self.stopped = False

    def push(self, token: int) -> str:
        """Adds a token, and returns the text that can now be released."""
        self._pending.append(token)
        if self._decode(self._context + self._pending).endswith("\ufffd"):
            return ""
        return self._release(self._held + self._take_pending(), last=False)

    def finish(self) -> str:
        """Returns the remaining text, without an incomplete character at its end."""
        return "" if self.stopped else self._release(self._held + self._take_pending().rstrip("\ufffd"), last=True)

    def _release(self, text: str, last: bool) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        begun = [] if last else [at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)]
        end = min(found or begun, default=len(text))
        self.stopped, self._held = bool(found), text[end:]
        self.text += text[:end]
        return text[:end]

    def _take_pending(self) -> str:
        text = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        self._context = self._pending if self._decode(self._pending) else self._context + self._pending
        self._pending = []
        return text

    def _decode(self, tokens: Tokens) -> str:
        return decode(self._tokenizer, tokens, skip_special_tokens=not self._special)
