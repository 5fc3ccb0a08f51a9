"""What a source's tokenizer does that no GGUF can make llama.cpp do."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from woqtool.base.text import some_of
from woqtool.storage.gguf.token_keys import SourceVocabulary
from woqtool.storage.gguf.tokenizer import SENTENCEPIECE, parts_of
from woqtool.storage.gguf.vocabulary import Vocabulary
from woqtool.tokenization.interface import added_prefix


@dataclass(frozen=True)
class Limit:
    """A reason why llama.cpp gives some texts other ids than the source does."""

    cause: str
    example: str
    applies_to: Callable[[str], object]  # whether it can change the ids of a text

    @property
    def notice(self) -> str:
        example = json.dumps(self.example)
        return f"llama.cpp gives some texts, such as {example}, other tokens than the source does: {self.cause}."


def splitting_limits(source: SourceVocabulary, written: Vocabulary) -> Iterator[Limit]:
    """`written` is what woq writes for `source`."""
    if any(step["type"] == "NFC" for step in parts_of(source.described.get("normalizer"))):
        cause = "the source joins a letter and its combining accent first (NFC), and a GGUF can't"
        yield Limit(cause, "cafe\u0301", lambda text: not unicodedata.is_normalized("NFC", text))
    yield from _added_token_limits(source, written)
    if source.kind == SENTENCEPIECE:
        yield from _sentencepiece_limits(source)


def _added_token_limits(source: SourceVocabulary, written: Vocabulary) -> Iterator[Limit]:
    added = [token for number, token in source.added.items() if number < source.size]

    def limit(texts: list[str], cause: str, example: str, pattern: str) -> Iterator[Limit]:
        if texts:
            any_of = f"(?:{'|'.join(map(re.escape, texts))})"
            yield Limit(
                cause.format(some_of(texts)), example.format(texts[0]), re.compile(pattern.format(any_of)).search
            )

    unlike = [token for token in added if token["rstrip"] != (token["id"] in written.strips_after)]
    yield from limit(
        [token["content"] for token in unlike],
        "a GGUF can't say which added tokens swallow the white space after them, which is wrong for {}",
        "{}\na",
        r"{}\s",
    )
    yield from limit(
        [token["content"] for token in added if token["lstrip"]],
        "a GGUF can't say that the white space before {} is swallowed",
        "a\n{}",
        r"\s{}",
    )
    yield from limit(
        [token["content"] for token in added if token["single_word"]],
        "a GGUF can't say that {} is a token only as a word of its own",
        "a{}a",
        r"\w{0}|{0}\w",
    )
    if any(step["type"] == "Prepend" for step in parts_of(source.described.get("normalizer"))):
        yield from limit(
            [token["content"] for token in added if token["normalized"]],
            "a GGUF can't say that {} is a token only after a space",
            "a{}",
            "{}",
        )


def _sentencepiece_limits(source: SourceVocabulary) -> Iterator[Limit]:
    marks = [token["content"] for token in source.added.values()]
    if source.metaspace_scheme == "first" and not source.adds_space:
        cause = (
            "the source puts a space before a text but none after a special token, and a GGUF that every llama.cpp "
            "and Ollama load can't say both. This one keeps the tokens of a chat that starts with a special token"
        )
        yield Limit(cause, "Hello", lambda text: not text.startswith((" ", *marks)))
    elif source.metaspace_scheme == "first" and marks:
        cause = "it puts a space after a special token, and the source doesn't"
        yield Limit(cause, f"{marks[0]}Hello", lambda text: any(mark in text for mark in marks))
    if source.metaspace_scheme and source.adds_space:
        cause = "it puts a space before a text that has one already"
        yield Limit(cause, " Hello", lambda text: text.startswith(" ") or any(f"{mark} " in text for mark in marks))


def other_limits(source: SourceVocabulary, written: Vocabulary) -> Iterator[str]:
    """Yields a notice for each thing that the GGUF loses of the source's tokens."""
    if beyond := [text for number, text in sorted(source.texts.items()) if number >= source.size]:
        yield f"The embedding has no row for the tokens {some_of(beyond)}, so llama.cpp will read them as plain text."
    first = [written.ids["bos"]] if written.adds_bos else []
    last = [written.ids["eos"]] if written.adds_eos else []
    if first and not added_prefix(source.tokenizer):
        yield 'llama.cpp puts the token BOS before any plain text, such as "Hello", and the source does not.'
    elif (whole := source.tokenizer.encode("Hello")) != first + source.tokenizer.encode("Hello", False) + last:
        example = json.dumps(source.tokenizer.decode(whole))
        yield f'The source reads the text "Hello" as {example}, and a GGUF can add no tokens but one BOS and one EOS.'
    if lost := [source.texts[x] for x in source.stops if x in source.texts and x not in written.stop_tokens]:
        yield f"A GGUF can't make llama.cpp stop at the tokens {some_of(lost)}. Give them to it as stop strings."
