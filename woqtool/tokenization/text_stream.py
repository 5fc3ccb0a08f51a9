"""Turns tokens into text as they come."""

from collections.abc import Sequence
from itertools import groupby

from woqtool.tokenization.interface import Tokenizer, Tokens, backend_of


def decode(tokenizer: Tokenizer, tokens: Tokens, skip_special_tokens: bool = False) -> str:
    """Decodes as the tokenizer does, but gives an added token as it was typed.

    A byte-level decoder takes the accented letters of an added token for the bytes that they stand for elsewhere.
    """
    backend = backend_of(tokenizer)
    if backend is None or backend.decoder is None or backend.decoder.decode(["\xc3\xa9"]) != "\xe9":
        return tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)

    def typed(token: int) -> str:
        added = backend.id_to_token(token) if backend.model.id_to_token(token) is None else None
        return added if added and not added.isascii() and backend.decode([token], skip_special_tokens) else ""

    return "".join(
        text * len(list(run)) if text else tokenizer.decode(list(run), skip_special_tokens=skip_special_tokens)
        for text, run in groupby(tokens, typed)
    )


class TextStream:
    """Gives text that ends at whole characters, and never any part of a stop string.

    A token's leading space can depend on what came before, so the last piece is decoded again with the next. That
    piece must start at a character too: one stray byte spoils a whole run of them in some tokenizers.
    """

    def __init__(self, tokenizer: Tokenizer, before: Tokens, stops: Sequence[str] = (), special: bool = False) -> None:
        """Special tokens give text only if `special`."""
        self._tokenizer, self._stops, self._special = tokenizer, stops, special
        tails = (list(before[-count:]) for count in range(4, 12))
        self._known = next((tail for tail in tails if "\ufffd" not in self._decode(tail)), [])
        self._pending: list[int] = []
        self._held = ""  # it may turn out to be the start of a stop string
        self.text = ""  # all that has been given
        self.stopped = False

    def push(self, token: int) -> str:
        self._pending.append(token)
        if self._decode(self._known + self._pending).endswith("\ufffd"):
            return ""
        return self._give(self._held + self._take_pending(), last=False)

    def finish(self) -> str:
        """The rest, without the part of a character that the last token may have begun."""
        return "" if self.stopped else self._give(self._held + self._take_pending().rstrip("\ufffd"), last=True)

    def _give(self, text: str, last: bool) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        begun = [] if last else [at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)]
        end = min(found or begun, default=len(text))
        self.stopped, self._held = bool(found), text[end:]
        self.text += text[:end]
        return text[:end]

    def _take_pending(self) -> str:
        text = self._decode(self._known + self._pending)[len(self._decode(self._known)) :]
        self._known = self._pending if self._decode(self._pending) else self._known + self._pending
        self._pending = []
        return text

    def _decode(self, tokens: Tokens) -> str:
        return decode(self._tokenizer, tokens, skip_special_tokens=not self._special)
