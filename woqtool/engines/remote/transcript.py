"""Recovers the tokens that a server wrote from its list of log-probabilities, which is neither complete nor exact.

- llama-server gives ids, but leaves out a token that ends within a character. The next token's bytes include it.
- Ollama gives only text, in which each byte of a partial character has become U+FFFD. It leaves out the stop token,
  and the marks of reasoning with the white space around them.
- Other servers leave out all that they have parsed out as reasoning or as tool calls.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

from woqtool.engines.remote.chat import Answer, Listed
from woqtool.tokenization.interface import Tokenizer, added_tokens, backend_of
from woqtool.tokenization.reply_formats import reply_format

LOST_BYTE = "\ufffd".encode()
MOST_HIDDEN_BYTES = 24  # in a run of tokens that llama-server leaves out
BREAKS = ("\n", "\n\n", "", " ")  # the white space that a model may write beside a mark of reasoning

Top = dict[int, float]  # the log-probabilities of a position's likeliest tokens


@dataclass(frozen=True)
class Transcript:
    tokens: list[int]
    tops: list[Top]  # for each token; empty where the server listed none
    stranger: Listed | None = None  # a token that the tokenizer lacks or numbers differently, where `tokens` ends
    is_whole: bool = True  # False if `tokens` ends early, since the rest can't be known

    def with_hidden(self, place: int, tokens: Sequence[int]) -> "Transcript":
        hidden: list[Top] = [{} for _ in tokens]
        return replace(
            self,
            tokens=[*self.tokens[:place], *tokens, *self.tokens[place:]],
            tops=[*self.tops[:place], *hidden, *self.tops[place:]],
        )

    def cut(self, length: int) -> "Transcript":
        return replace(self, tokens=self.tokens[:length], tops=self.tops[:length], is_whole=False)


@dataclass(frozen=True)
class Spellings:
    """The bytes that each token of a vocabulary stands for."""

    of_token: list[bytes]
    added: frozenset[int]  # the special and other added tokens, whose spelling a server may change or leave out
    single_bytes: frozenset[int]  # SentencePiece's byte tokens, of which some spell the same as an ordinary token

    @classmethod
    def of(cls, tokenizer: Tokenizer, count: int) -> "Spellings":
        """Reads a Hugging Face tokenizer. `count` is the model's vocabulary, whose padding has no spelling."""
        from woqtool.storage.gguf.vocabulary import BYTE_TOKENS, bytes_of_piece  # The gguf package is slow to import.

        backend, added = backend_of(tokenizer), added_tokens(tokenizer)
        ids = backend.get_vocab() if backend else cast(Any, tokenizer).get_vocab()
        is_byte_level = sum("Ġ" in piece for piece in ids) > sum("▁" in piece for piece in ids)
        pieces = {token: piece for piece, token in ids.items()}

        def spelling(token: int) -> bytes:
            piece = pieces.get(token, "")
            if piece in BYTE_TOKENS:
                return BYTE_TOKENS[piece]
            return added[token].content.encode() if token in added else bytes_of_piece(piece, is_byte_level)

        single_bytes = frozenset(ids[piece] for piece in BYTE_TOKENS if piece in ids)
        return cls(list(map(spelling, range(count))), frozenset(added), single_bytes)

    @cached_property
    def tokens(self) -> dict[bytes, int]:
        """The token for each spelling. A model writes a byte token only if no ordinary token has that spelling."""
        ordinary_last = sorted(range(len(self.of_token)), key=lambda token: token not in self.single_bytes)
        return {self.of_token[token]: token for token in ordinary_last if self.of_token[token]}


class Transcriber:
    def __init__(self, tokenizer: Tokenizer, spellings: Spellings) -> None:
        self._tokenizer, self._added = tokenizer, spellings.added
        self._spellings, self._tokens_by_spelling = spellings.of_token, spellings.tokens
        self._thought = reply_format(tokenizer, str(tokenizer.chat_template), None).thought

    def transcripts(self, answer: Answer, prompt: str) -> list[Transcript]:
        """Returns what the server may have written. There are several only if it hid white space beside reasoning."""
        listed = self._listed_tokens(answer)
        if not listed.tokens:
            return [listed]
        candidates = list(self._with_reasoning(listed, answer, prompt))
        fitting = [x for x in candidates if not listed.is_whole or self._hidden_count(answer, x) in (0, None)]
        return list({tuple(x.tokens): x for x in fitting or candidates}.values())

    def _hidden_count(self, answer: Answer, transcript: Transcript) -> int | None:
        """Returns how many more tokens the server counts than the transcript has, but for an unlisted stop token."""
        if answer.new_tokens is None:
            return None
        missing = answer.new_tokens - len(transcript.tokens)
        return 0 if missing == 1 and answer.has_ended else missing

    def _listed_tokens(self, answer: Answer) -> Transcript:
        parts = answer.parts
        text = "".join([parts.reasoning, parts.content, *(call["arguments"] for call in parts.calls)])
        wide_bytes = (byte for byte in text.encode(errors="replace") if byte >= 0x80)
        tokens: list[int] = []
        tops: list[Top] = []
        doubt = None  # the first position at which tokens were inferred that could also have been others
        for entry in answer.listed:
            spelling = _restored(entry.spelling, wide_bytes) if entry.id is None else entry.spelling
            is_masked = entry.id is None and LOST_BYTE in entry.spelling
            if spelling is None or (
                is_masked and not (answer.masks_each_byte and spelling in self._tokens_by_spelling)
            ):
                return Transcript(tokens, tops, is_whole=False)
            token = self._tokens_by_spelling.get(spelling) if entry.id is None else entry.id
            if stranger := self._stranger(entry, spelling, token):
                return Transcript(tokens, tops, stranger, is_whole=False)
            if token is None:
                return Transcript(tokens, tops, is_whole=False)
            ways = list(self._splits(_partial_start(spelling, self._spellings[token])))
            if not ways:
                return Transcript(tokens, tops, is_whole=False)
            if ways[1:] and doubt is None:
                doubt = len(tokens)
            hidden = min(ways, key=len)
            if sum(len(way) == len(hidden) for way in ways) > 1:
                return Transcript(tokens, tops, is_whole=False)
            tokens += [*hidden, token]
            tops += [*({} for _ in hidden), self._top(entry, token)]
        whole = Transcript(tokens, tops)
        return whole if doubt is None or answer.new_tokens == len(tokens) else whole.cut(doubt)

    def _stranger(self, entry: Listed, spelling: bytes, token: int | None) -> Listed | None:
        """Returns a token that shows that the server has another vocabulary, if this entry has one."""
        if entry.id is None:
            return entry if token is None and spelling else None
        for listed in (replace(entry, spelling=b""), *entry.top):
            if listed.id not in range(len(self._spellings)):
                return listed
            own = self._spellings[listed.id or 0]
            if own and listed.spelling and listed.spelling != own and listed.id not in self._added:
                return listed
        return None

    def _top(self, entry: Listed, token: int) -> Top:
        """Returns the top tokens that can be identified. The others count as part of the unlisted probability."""
        top: Top = {}
        for other in entry.top:
            known = None if LOST_BYTE in other.spelling else self._tokens_by_spelling.get(other.spelling)
            if (found := known if other.id is None else other.id) is not None:
                top.setdefault(found, other.log_probability)
        return top | {token: entry.log_probability} if entry.top else {}

    def _splits(self, spelling: bytes) -> Iterator[list[int]]:
        """Yields each way to write these bytes as tokens of which none ends with a whole character."""
        if not spelling:
            yield []
        for end in range(len(spelling) if len(spelling) <= MOST_HIDDEN_BYTES else 0, 0, -1):
            if (token := self._tokens_by_spelling.get(spelling[:end])) is not None and spelling[end - 1] >= 0x80:
                yield from ([token, *rest] for rest in itertools.islice(self._splits(spelling[end:]), 16))

    def _with_reasoning(self, listed: Transcript, answer: Answer, prompt: str) -> Iterator[Transcript]:
        """Yields the transcript with each way to put back the reasoning, or its marks, if the server left them out."""
        opening, closing = self._thought or ("", "")
        spelled = [self._spellings[token] for token in listed.tokens]
        text, reasoning = b"".join(spelled).decode(errors="replace"), answer.parts.reasoning
        is_open = bool(opening) and prompt.rstrip().endswith(opening)
        lacks_tokens = listed.is_whole and (self._hidden_count(answer, listed) or 0) > 1 and not answer.parts.calls
        lists_reasoning = bool(reasoning) and _start_alike(text.lstrip(), reasoning.lstrip())
        if not opening or opening in text or closing in text or not (reasoning or lacks_tokens):
            is_known = opening or not reasoning or reasoning.strip()[:20] in text
            yield listed if is_known else listed.cut(0)
            return
        ends = list(itertools.accumulate(map(len, spelled), initial=0))
        thought_bytes = len(text.encode()) - len(text.lstrip().encode()) + len(reasoning.strip().encode())
        place = next((index for index, end in enumerate(ends) if end >= thought_bytes), len(spelled))
        place = place if lists_reasoning else 0
        while lists_reasoning and place < len(spelled) and not spelled[place].strip():
            place += 1
        starts = [""] if is_open and lists_reasoning else [("" if is_open else opening) + gap for gap in BREAKS]
        if lists_reasoning:
            middles = [closing + gap for gap in BREAKS] if place < len(spelled) else [""]
            pairs = list(itertools.product(starts, middles))
        else:
            befores = BREAKS[:3:2] if reasoning else [""]
            hidden = itertools.product(starts, befores, BREAKS[:3])
            pairs = [("", f"{start}{reasoning.strip()}{before}{closing}{after}") for start, before, after in hidden]
        for start, middle in pairs:
            yield listed.with_hidden(place, self._encode(middle)).with_hidden(0, self._encode(start))

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False) if text else []


def _start_alike(a: str, b: str) -> bool:
    return a[: len(b)].rstrip("\ufffd") == b[: len(a[: len(b)].rstrip("\ufffd"))]


def _partial_start(spelling: bytes, own: bytes) -> bytes:
    """Returns the bytes of unlisted tokens that llama-server has put before a token's `own`. It also holds back text
    that may begin a stop string, and lists that again later, but such text ends with a whole character."""
    before = spelling.removesuffix(own) if own and spelling.endswith(own) else b""
    is_partial = before.decode(errors="ignore").encode() != before
    return before if is_partial else b""


def _restored(spelling: bytes, wide_bytes: Iterator[int]) -> bytes | None:
    """Puts back the bytes that became U+FFFD. `wide_bytes` yields the reply's bytes beyond ASCII, from this token on.
    Returns None if they run out."""
    restored = bytearray()
    for byte in spelling.replace(LOST_BYTE, b"\xff"):  # UTF-8 never holds the byte FF.
        known = next(wide_bytes, None) if byte >= 0x80 else byte
        if byte == 0xFF and known is None:
            return None
        restored.append(known if byte == 0xFF and known is not None else byte)
    return bytes(restored)
