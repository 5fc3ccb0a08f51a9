"""What a source's tokenizer does that no GGUF can make llama.cpp do."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from woqtool.base.text import some_of
from woqtool.storage.gguf.token_keys import SourceVocabulary
from woqtool.storage.gguf.tokenizer import SENTENCEPIECE, parts_of
from woqtool.tokenization.interface import added_prefix

# The flags of an added token that a GGUF has no key for. Each maps to a phrase for the notice, an example of a text
# that gets different ids, and a pattern that finds such texts. `{}` stands for the tokens that have the flag.
ADDED_TOKEN_FLAGS = {
    "rstrip": ("which added tokens swallow the white space after them, which is wrong for {}", "{}\na", r"{}\s"),
    "lstrip": ("that the white space before {} is swallowed", "a\n{}", r"\s{}"),
    "single_word": ("that {} is a token only as a word of its own", "a{}a", r"\w{0}|{0}\w"),
    "normalized": ("that {} is a token only after a space", "a{}", "{}"),
}


@dataclass(frozen=True)
class Limit:
    """A reason why llama.cpp gives some texts other ids than the source does."""

    cause: str
    example: str
    applies_to: Callable[[str], object]  # whether this limit can change the ids of a given text

    @property
    def notice(self) -> str:
        example = json.dumps(self.example)
        return f"llama.cpp gives some texts, such as {example}, other tokens than the source does: {self.cause}."


def splitting_limits(source: SourceVocabulary) -> Iterator[Limit]:
    normalizers = [step["type"] for step in parts_of(source.described.get("normalizer"))]
    if "NFC" in normalizers:
        cause = "the source joins a letter and its combining accent first (NFC), and a GGUF can't"
        yield Limit(cause, "cafe\u0301", lambda text: not unicodedata.is_normalized("NFC", text))
    for flag, (what, example, pattern) in ADDED_TOKEN_FLAGS.items():
        flagged_in_gguf = source.written.strips_after if flag == "rstrip" else frozenset()
        texts = [x["content"] for number, x in source.embedded_added.items() if x[flag] != (number in flagged_in_gguf)]
        if texts and (flag != "normalized" or "Prepend" in normalizers):
            affected = re.compile(pattern.format(f"(?:{'|'.join(map(re.escape, texts))})"))
            yield Limit(f"a GGUF can't say {what.format(some_of(texts))}", example.format(texts[0]), affected.search)
    if source.kind == SENTENCEPIECE:
        yield from _sentencepiece_limits(source)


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


def other_limits(source: SourceVocabulary) -> Iterator[str]:
    """Yields a notice for each loss apart from splitting: tokens without a row, BOS and EOS, and stop tokens."""
    written, tokenizer = source.written, source.tokenizer
    if beyond := list(source.without_rows.values()):
        yield f"The embedding has no row for the tokens {some_of(beyond)}, so llama.cpp will read them as plain text."
    if written.adds_bos and not added_prefix(tokenizer):
        yield 'llama.cpp puts the token BOS before any plain text, such as "Hello", and the source does not.'
    elif (whole := tokenizer.encode("Hello")) != written.with_bos_and_eos(tokenizer.encode("Hello", False)):
        example = json.dumps(tokenizer.decode(whole))
        yield f'The source reads the text "Hello" as {example}, and a GGUF can add no tokens but one BOS and one EOS.'
    if lost := [source.texts[x] for x in source.stops if x in source.texts and x not in written.stop_tokens]:
        yield f"A GGUF can't make llama.cpp stop at the tokens {some_of(lost)}. Give them to it as stop strings."
