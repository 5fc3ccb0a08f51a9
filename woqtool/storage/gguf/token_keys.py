"""Turns a source model's tokenizer into the keys of a GGUF."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf import TokenType

from woqtool.base.errors import InputError
from woqtool.base.text import some_of
from woqtool.storage.gguf import token_rules as rules
from woqtool.storage.gguf.tokenizer import GEMMA4, SENTENCEPIECE, parts_of, tokenizer_kind
from woqtool.storage.gguf.vocabulary import BYTE_TOKENS, NAME, PREFIX, TEMPLATE, Vocabulary
from woqtool.tokenization.embedded import EmbeddedTokenizer
from woqtool.tokenization.interface import added_prefix

AddedToken = Mapping[str, Any]  # an entry of tokenizer.json's added_tokens


@dataclass(frozen=True)
class SourceVocabulary:
    """A source model's tokenizer, and the keys that woq writes for it.

    Anything that needs `kind` raises Unsupported if woq knows no name in llama.cpp for the way that it splits text.
    """

    label: str
    architecture: str
    described: Mapping[str, Any]  # the parsed tokenizer.json
    tokenizer: EmbeddedTokenizer
    size: int  # the number of rows in the embedding
    stops: Sequence[int]  # the tokens that end an answer, with EOS first
    assumed_kind: str | None = None  # the `kind` to assume for an unknown tokenizer, in checks that split no text

    @cached_property
    def kind(self) -> str:
        return self.assumed_kind or tokenizer_kind(self.described)

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        return {token["id"]: token for token in self.described.get("added_tokens", ())}

    @cached_property
    def embedded_added(self) -> dict[int, AddedToken]:
        """The added tokens that have a row in the embedding, by id."""
        return {number: token for number, token in self.added.items() if number < self.size}

    @cached_property
    def texts(self) -> dict[int, str]:
        """Every token by its id, as the tokenizer spells it. Some may lie beyond the embedding."""
        return {number: text for text, number in self.tokenizer.backend.get_vocab().items()}

    @property
    def without_rows(self) -> dict[int, str]:
        return {number: text for number, text in sorted(self.texts.items()) if number >= self.size}

    @cached_property
    def merges(self) -> list[str]:
        return [x if isinstance(x, str) else " ".join(x) for x in self.described["model"].get("merges", ())]

    @cached_property
    def metaspace_scheme(self) -> str | None:
        """Which pieces of a text get a space before them: "first", "always" or "never"."""
        steps = parts_of(self.described.get("pre_tokenizer"))
        return next((step["prepend_scheme"] for step in steps if step["type"] == "Metaspace"), None)

    @cached_property
    def adds_space(self) -> bool:
        """Whether the GGUF asks for a space before a text.

        llama.cpp then puts a space after every added token too, which the scheme "first" doesn't. So either chats or
        plain texts must get other ids than in the source. woq keeps the ids of chats for a chat model, and the ids of
        plain text for any other.
        """
        if self.kind != SENTENCEPIECE:
            return False
        marks = ("bos_token", "eos_token", *(token["content"] for token in self.added.values()))
        if self.metaspace_scheme == "first" and any(map(self.is_in_template, marks)):
            return False
        return self.texts[self.tokenizer.encode("a", add_special_tokens=False)[0]].startswith("▁")

    def is_in_template(self, text: str) -> bool:
        return any(text in template for template in self.tokenizer.chat_templates.values())

    def is_special(self, number: int) -> bool:
        return number in self.added and self.added[number]["special"]

    def spelling(self, number: int) -> str:
        """Returns an added token's text in the GGUF. llama.cpp matches and prints that text literally, so an added word
        needs real spaces where SentencePiece writes "▁"."""
        text = self.texts[number]
        if not self.described["model"].get("byte_fallback") or self.is_special(number) or self.is_in_template(text):
            return text
        spaced = text.replace("▁", " ")
        return spaced if self.tokenizer.backend.token_to_id(spaced) is None else text

    def require_rows(self) -> None:
        """Raises InputError if a prompt or the end of an answer needs a token that the embedding has no row for."""
        named = filter(self.is_in_template, self.tokenizer.special_tokens_map)
        needed = {*self.stops, *added_prefix(self.tokenizer), *map(self.tokenizer.special_id, named)}
        if lost := [text for token, text in self.without_rows.items() if token in needed or self.is_in_template(text)]:
            raise InputError(
                f"The embedding of {self.label} has {self.size:,} rows, and none for the tokens {some_of(lost, 8)}, "
                "which its prompts or stop tokens need. Save the model after resize_token_embeddings, or with the "
                "tokenizer that it was trained with."
            )

    @cached_property
    def keys(self) -> dict[str, Any]:
        """The key `general.name`, and all the keys under `tokenizer.`."""
        self.require_rows()
        entries = [self._text_and_type(number) for number in range(self.size)]
        tokens, types = [text for text, _ in entries], [int(kind) for _, kind in entries]
        own = self._splitting_keys() | {"tokens": tokens, "token_type": types} | self._id_keys()
        strips = [token["content"] for token in self.embedded_added.values() if token["rstrip"]]
        keeps = [token["content"] for token in self.embedded_added.values() if not token["rstrip"]]
        name = rules.name_for(self.label, strips, keeps, set(tokens))
        return {NAME: name} | {PREFIX + key: value for key, value in own.items()} | self._template_keys()

    @cached_property
    def written(self) -> Vocabulary:
        """What llama.cpp makes of the keys that woq writes for this source."""
        return Vocabulary(self)

    @cached_property
    def _bos_id(self) -> int | None:
        return next(iter(added_prefix(self.tokenizer)), self.tokenizer.bos_token_id)

    @cached_property
    def _is_gemma4(self) -> bool:
        """Whether `tokenizer.ggml.model` is written as `gemma4`. Ollama needs that value to load a Gemma 4, and it
        makes llama.cpp start every text with BOS."""
        is_alike = self.kind == SENTENCEPIECE and not self.adds_space and self._bos_id is not None
        return self.architecture == GEMMA4 and is_alike

    def _text_and_type(self, number: int) -> tuple[str, TokenType]:
        """An added token is USER_DEFINED if llama.cpp is to print it in an answer, and CONTROL if it is to hide it."""
        if (text := self.texts.get(number)) is None:
            return f"[PAD{number}]", TokenType.UNUSED
        if number not in self.added:
            return text, TokenType.BYTE if self.kind == SENTENCEPIECE and text in BYTE_TOKENS else TokenType.NORMAL
        is_hidden = self.is_special(number) or number in self.stops or rules.PLACEHOLDER.fullmatch(text)
        kind = TokenType.CONTROL if is_hidden and text not in rules.REPLY_MARKS else TokenType.USER_DEFINED
        return self.spelling(number), kind

    def _splitting_keys(self) -> dict[str, Any]:
        merges = self.merges
        if self.kind != SENTENCEPIECE:
            return {"model": "gpt2", "pre": self.kind, "merges": merges}
        # Without merges, llama.cpp joins the pair whose token scores highest.
        ranks = {merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))}
        scores = [-float(ranks.get(self.texts.get(number, ""), len(merges))) for number in range(self.size)]
        keys = {"model": GEMMA4, "merges": merges} if self._is_gemma4 else {"model": "llama", "pre": self.kind}
        return keys | {"scores": scores, "add_space_prefix": self.adds_space}

    def _id_keys(self) -> dict[str, Any]:
        tokenizer, model = self.tokenizer, self.described["model"]
        unknown = tokenizer.backend.token_to_id(model.get("unk_token") or "") if self.kind == SENTENCEPIECE else None
        ids = {"bos": self._bos_id, "unknown": unknown, "padding": tokenizer.special_id("pad_token")}
        ids |= self._stop_ids()
        keys: dict[str, Any] = {f"{name}_token_id": x for name, x in ids.items() if x is not None and x < self.size}
        keys["add_bos_token"] = bool(added_prefix(tokenizer)) or self._is_gemma4
        keys["add_eos_token"] = tokenizer.encode("a")[-1] == tokenizer.eos_token_id
        return keys

    def _stop_ids(self) -> dict[str, int]:
        """Assigns the stop tokens to the names in STOP_KEYS. llama.cpp knows the usual stop tokens by their text, so
        the keys after `eos` go to the unknown ones. If `eom` or `eot` is still free, it goes to a token that only a
        recent llama.cpp knows."""
        stops = [number for number in self.stops if number in self.texts] or self._stand_in_for_eos()
        unknown = [number for number in stops[1:] if self.texts[number] not in rules.STOPS]
        recent = [x for x in stops[1:] if x not in unknown and self.texts[x] not in rules.LONG_KNOWN_STOPS]
        named = [*stops[:1], *unknown]
        named += recent[: max(rules.STOP_KEYS.index("eot") + 1 - len(named), 0)]
        return dict(zip(rules.STOP_KEYS, named, strict=False))

    def _stand_in_for_eos(self) -> list[int]:
        """Returns a special token to name as EOS for a source without one, preferring a token at which llama.cpp stops
        anyway. Without the key, llama.cpp takes a fixed id for EOS, which is often a comma."""
        special = [number for number in self.embedded_added if self.is_special(number)]
        return sorted(special, key=lambda number: self.texts[number] not in rules.STOPS)[:1]

    def _template_keys(self) -> dict[str, Any]:
        templates = self.tokenizer.chat_templates
        named = {template_key(name): text for name, text in templates.items() if name != "default"}
        keys = {f"{TEMPLATE}.{name}": text for name, text in named.items()}
        listed = {TEMPLATE + "s": list(named), TEMPLATE: templates.get("default")}
        return keys | {key: value for key, value in listed.items() if value}


def template_key(name: str) -> str:
    """Returns a chat template's name as it is spelled in a GGUF's key."""
    return re.sub(r"[^A-Za-z0-9]", "_", name)
