"""Keeps a conversation's text from becoming the tokens that give a chat its structure, which are called marks here.

A template may trim, split and join its inputs, so no search of the inputs alone can tell which marks they will form.
Instead, each input character that could be part of a mark is followed by a tag before rendering. A mark in the
rendered text that holds a tagged character came from the inputs, and is encoded as ordinary text.
"""

import re
import secrets
import string
from bisect import bisect_left
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import tokenizers

from woqtool.tokenization.chat import Message, text_of
from woqtool.tokenization.interface import Tokenizer, Tokens, TooLong, added_tokens, backend_of

BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # A token like <|name|> is a mark, even if it isn't special.
MARKUP = re.compile(r"</?[^\s<>]+>|\[/?[A-Z_]+\]")
# A model writes these marks within its own answer, and templates look for them in an assistant's earlier text.
IN_ANSWERS = re.compile(
    r"(?i)think|thought|tool.?(call|sep)|arg_(key|value)|\[ARGS]|\[CALL_ID]|<\|channel>|<channel\|>"
)
# Templates test for these keys, roles and types, so they must stay as they are even where a mark has the same name.
KNOWN_KEYS = (
    *("role", "content", "type", "text", "thinking", "tool_calls", "function", "name", "arguments"),
    *("description", "parameters", "properties", "required"),
)
KNOWN_KINDS = ("system", "developer", "user", "assistant", "tool", "function", "text")
MAX_TAGS = 1_000_000  # the most tags in one text, since each takes 16 characters
FLAGS = ("single_word", "lstrip", "rstrip", "normalized")  # the settings by which an added token is matched
AROUND_NAMES = string.punctuation + string.whitespace + "\uff5c"  # what may surround the name in a mark


def new_tag() -> str:
    """Returns digits, which survive a template's filters. Only the first is a 9, so no two matches can overlap."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(15))


def without_tags(text: str, tag: str) -> tuple[str, list[int]]:
    """Returns the text without its tags, and the positions in that text at which the tags stood."""
    pieces = text.split(tag)
    return "".join(pieces), list(accumulate(map(len, pieces[:-1])))


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    starts: list[int]  # each token's position in the text; empty if the tokenizer gives no offsets
    has_quoted_marks: bool  # whether the inputs spelled a mark, which was encoded as text


class Marks:
    """The marks of one tokenizer and chat template. `texts` has each mark's text by its id."""

    def __init__(
        self, tokenizer: Tokenizer, template_text: str, stop_tokens: Collection[int], text_in_answers: Collection[str]
    ) -> None:
        """`template_text` is the template's source, together with samples of what it writes. The marks among
        `text_in_answers` become text even in an assistant's message."""
        self._tokenizer: Any = tokenizer
        self._backend = backend_of(tokenizer)
        self._normalizer = self._backend.normalizer if self._backend else None
        self._added = added_tokens(tokenizer)
        self._secret = new_tag()
        self.texts = {
            token: entry.content
            for token, entry in self._added.items()
            if entry.content.strip()
            and (entry.special or token in stop_tokens or _is_structure(entry.content, template_text))
        }
        self._aliases = {token: f"{self._secret}{token:08d}" for token in self.texts}
        bare = [text.strip("\u2581" + string.whitespace) or text for text in self.texts.values()]
        self._names = {text.strip(AROUND_NAMES) for text in bare} - {""}
        # A mark is caught by a tag on its first or last character, such as a bracket, or else on the whole word.
        self._edges = {edge for text in bare for edge in (text[0], text[-1]) if not edge.isalnum()}
        self._edges |= {edge for edge in self._normalized("".join(self._edges)) if not edge.isalnum()} - {" ", "\u2581"}
        self._words = [text for text in bare if text[0].isalnum() and text[-1].isalnum()]
        markup = set(MARKUP.findall(template_text))
        # The template's markup that isn't a mark, such as <tools>, stays untagged, so that the template can find it.
        self._markup = [text for text in markup if not any(mark in text for mark in bare)]
        self._keywords = set(re.findall(r"""['"](/?\w+)['"]""", template_text))
        self._in_answers = [text for text in bare if IN_ANSWERS.search(text) and text not in text_in_answers]

    def among(self, tokens: Tokens) -> list[int]:
        return [token for token in tokens if token in self.texts]

    def tagged(self, value: Any, tag: str) -> Any:
        """Returns a copy of a JSON-like value with tags in its strings and keys."""
        if isinstance(value, Mapping):
            return {self._tagged_key(key, tag): self._tagged_item(key, item, tag) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.tagged(item, tag) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        if hasattr(value, "model_dump"):  # The openai package's tool calls are pydantic models.
            return self.tagged(value.model_dump(), tag)
        if isinstance(value, str) and value.strip() in self._keywords and value.strip() not in self._words:
            return value  # The template compares its inputs with this word.
        return self._tagged_text(value if isinstance(value, str) else str(value), tag, self._markup)

    def tagged_message(self, message: Message, tag: str) -> Message:
        """Returns a tagged copy of a message. In an assistant's text, the marks of reasoning and calls stay marks."""
        if message["role"] != "assistant":
            return self.tagged(message, tag)
        content = self._tagged_text(text_of(message.get("content")), tag, self._markup + self._in_answers)
        return self.tagged({**message, "content": ""}, tag) | {"content": content}

    def encode(self, text: str, tags: list[int]) -> Encoded:
        """Encodes a text, with each tagged mark as ordinary text. `tags` are the positions from `without_tags`."""
        finder, real_ids = self._finder
        found = finder.encode(text)  # An added token's span includes any white space that the token strips.
        spans = [(real_ids[token], *span) for token, span in zip(found.ids, found.offsets, strict=True) if token]
        genuine = [
            (token, start, end)
            for token, start, end in spans
            if token not in self.texts or bisect_left(tags, start + 1) == bisect_left(tags, end + 1)
        ]
        has_quoted_marks = len(genuine) < len(spans)
        if not self._backend:
            return Encoded(self._encode_pieces(text, genuine), [], has_quoted_marks)
        return Encoded(*self._encode_whole(text, genuine), has_quoted_marks)

    def _tagged_key(self, key: Any, tag: str) -> Any:
        return self._tagged_text(key, tag, self._markup) if isinstance(key, str) and key not in KNOWN_KEYS else key

    def _tagged_item(self, key: Any, item: Any, tag: str) -> Any:
        return item if key in ("role", "type") and item in KNOWN_KINDS else self.tagged(item, tag)

    def _tagged_text(self, text: str, tag: str, kept: list[str]) -> str:
        """Puts a tag after each character that could be the edge of a mark, except within the phrases in `kept`."""
        if not tag:
            return text
        present = [phrase for phrase in kept if phrase in text]
        if text.strip(AROUND_NAMES) in self._names and not present:  # The template may add a mark's brackets.
            return re.sub(r"\S", rf"\g<0>{tag}", text)
        risky = [c for c in set(text) if c in self._edges or not self._edges.isdisjoint(self._normalized(c))]
        if not risky and not self._words:
            return text
        if sum(map(text.count, risky)) > MAX_TAGS:
            raise TooLong(f"A message has more than {MAX_TAGS:,} brackets. Shorten it.")
        pattern = f"({_any_of(present)})|(?i:{_any_of([*self._words, *risky])})"
        return re.sub(pattern, lambda match: match[1] or match[0][0] + tag + match[0][1:], text)

    def _normalized(self, text: str) -> str:
        is_valid = not re.search("[\ud800-\udfff]", text)
        return self._normalizer.normalize_str(text) if self._normalizer and is_valid else text

    def _encode_whole(self, text: str, genuine: list[tuple[int, int, int]]) -> tuple[list[int], list[int]]:
        """Returns the tokens and their positions. The `genuine` spans' marks are replaced with secret aliases, and a
        tokenizer that knows only those encodes the text in one call, so prefix spaces and stripping work as usual."""
        renamed, real_ids = self._aliased_tokenizer
        pieces = []
        growths = []  # how many characters each alias adds to the text
        done = 0
        for token, start, end in genuine:
            if token in self.texts:
                span, mark, alias = text[start:end], self.texts[token], self._aliases[token]
                pieces += [text[done:start], span.replace(mark, alias) if mark in span else alias]
                growths.append(len(pieces[-1]) - len(span))
                done = end
        aliased = "".join(pieces) + text[done:]
        encoding = renamed.encode(aliased)
        grown = 0
        tokens: list[int] = []
        starts: list[int] = []
        later_growths = iter(growths)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            source, real = aliased[start:end], real_ids.get(token)
            is_alias = real in self.texts and self._secret in source
            is_added = real is not None and (is_alias or real not in self.texts)
            ids = [real_ids[token]] if is_added else self._as_text(token, source)
            tokens += ids
            starts += [start - grown] * len(ids)
            grown += next(later_growths, 0) if is_alias else 0
        return tokens, starts

    def _as_text(self, token: int, source: str) -> list[int]:
        """Returns a token, or its characters if it is a mark, which some vocabularies can produce from plain text."""
        if token not in self.texts or self.texts[token] not in self._normalized(source):
            return [token]
        model = self._backend.model
        return [piece.id for character in model.id_to_token(token) for piece in model.tokenize(character)]

    def _encode_pieces(self, text: str, genuine: list[tuple[int, int, int]]) -> list[int]:
        """Encodes the text between added tokens piece by piece, as a tokenizer written in Python does anyway."""
        tokens, done = [], 0
        for token, start, end in [*genuine, (None, len(text), len(text))]:
            if start > done:
                tokens += self._tokenizer.encode(text[done:start], add_special_tokens=False, split_special_tokens=True)
            tokens += [] if token is None else [token]
            done = end
        return tokens

    @cached_property
    def _finder(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that finds only added tokens. All other text gets the id 0."""
        unknown = new_tag()
        return self._with_added_tokens(tokenizers.models.WordLevel({unknown: 0}, unk_token=unknown), None, {})

    @cached_property
    def _aliased_tokenizer(self) -> tuple[Any, dict[int, int]]:
        return self._with_added_tokens(self._backend.model, self._backend.pre_tokenizer, self._aliases)

    def _with_added_tokens(self, model: Any, splitter: Any, aliases: Mapping[int, str]) -> tuple[Any, dict[int, int]]:
        """Returns a tokenizer whose added tokens have these aliases, and a map from their ids to the real ids."""
        built: Any = tokenizers.Tokenizer(model)
        built.normalizer, built.pre_tokenizer = self._normalizer, splitter
        copies = {
            token: tokenizers.AddedToken(aliases.get(token, entry.content), **{x: getattr(entry, x) for x in FLAGS})
            for token, entry in self._added.items()
        }
        built.add_tokens(list(copies.values()))
        return built, {built.token_to_id(copy.content): token for token, copy in copies.items()}


def _is_structure(added: str, template_text: str) -> bool:
    """Whether an added token that isn't special is a mark. An ordinary word isn't, even if the template holds it."""
    if len(added) < 3 or not re.search(r"[^\w\s]", added):
        return False
    closing = f"{added[0]}/{added[1:]}"
    return added in template_text or closing in template_text or BARRED.fullmatch(added) is not None


def _any_of(texts: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
