"""What a GGUF's keys say of its tokenizer, as llama.cpp takes them, and a tokenizer made from that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tokenizers
from gguf import TokenType

from woqtool.engine.chat import apply_templates
from woqtool.engine.interface import Tokens
from woqtool.errors import Unsupported
from woqtool.formats.gguf.header import damaged
from woqtool.formats.gguf.reader import GgufFile
from woqtool.formats.gguf.tokenizer import ALIASES, KNOWN_STOPS, SENTENCEPIECE, SPLITTERS

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
STARTS_WITH_BOS = (SENTENCEPIECE, "llama-bpe", "tekken")  # unless a key says otherwise
ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self.tokens, self.merges = file.strings(PREFIX + "tokens"), file.strings(PREFIX + "merges")
        self.types = file.key(PREFIX + "token_type", list) or [TokenType.NORMAL] * len(self.tokens)
        self.scores = file.key(PREFIX + "scores", list) or [0.0] * len(self.tokens)
        if not len(self.tokens) == len(self.types) == len(self.scores) or str in map(type, self.scores[:1]):
            raise damaged(file.label, "its tokens, their types and their scores don't go together")
        model, named = file.key(PREFIX + "model", str), file.key(PREFIX + "pre", str)
        usual = next((name for name, others in ALIASES.items() if named in others.split()), named)
        if model == "gpt2":
            self.splitter = usual if usual not in (None, SENTENCEPIECE) else "llama.cpp's fallback"
        else:
            self.splitter = SENTENCEPIECE if model in ("llama", "gemma4") else f"the model {model}"
        self.ids = {
            name: number
            for name in ("bos", "eos", "eot", "eom", "unknown", "padding")
            if (number := file.key(f"{PREFIX}{name}_token_id", int)) is not None and 0 <= number < len(self.tokens)
        }
        if self.splitter == SENTENCEPIECE and len(self.tokens) > 2:
            self.ids = {"unknown": 0, "bos": 1, "eos": 2} | self.ids
        adds_bos = file.key(PREFIX + "add_bos_token", bool)
        self.adds_bos = self.splitter in STARTS_WITH_BOS if adds_bos is None else adds_bos
        self.adds_eos = bool(file.key(PREFIX + "add_eos_token", bool))
        self.adds_space = file.key(PREFIX + "add_space_prefix", bool) is not False and model == "llama"
        keys = {key.removeprefix(TEMPLATE)[1:] or "default": key for key in file.keys if key.startswith(TEMPLATE)}
        keys = {name: key for name, key in keys.items() if key != TEMPLATE + "s"}  # which lists the names
        self.templates = {name: text for name, key in keys.items() if (text := file.key(key, str))}

    @property
    def stop_tokens(self) -> frozenset[int]:
        by_text = (number for number, token in enumerate(self.tokens) if token in KNOWN_STOPS)
        return frozenset([*by_text, *(self.ids[name] for name in ("eos", "eot", "eom") if name in self.ids)])

    def rebuilt(self) -> "GgufTokenizer":
        """Without llama.cpp. Raises Unsupported for a way of splitting that woq doesn't know."""
        backend = self._sentencepiece() if self.splitter == SENTENCEPIECE else self._byte_level()
        for token, kind in zip(self.tokens, self.types, strict=True):
            if kind in ADDED:
                backend.add_tokens([tokenizers.AddedToken(token, special=kind != ADDED[1], normalized=False)])
        first = [self.ids["bos"]] if self.adds_bos and "bos" in self.ids else []
        last = [self.ids["eos"]] if self.adds_eos and "eos" in self.ids else []

        def encode(text: str, add_special_tokens: bool) -> list[int]:
            tokens = backend.encode(text).ids
            return first + tokens + last if add_special_tokens else tokens

        return GgufTokenizer(self, encode, backend.decode)

    def _byte_level(self) -> tokenizers.Tokenizer:
        found = next((key for key, name in SPLITTERS.items() if name == self.splitter), None)
        if found is None:
            raise Unsupported(f"its way of splitting text, {self.splitter}")
        steps, whole_words = found
        splitters = tokenizers.pre_tokenizers
        parts: list[Any] = [splitters.Digits(individual_digits=True)] if "digits" in steps else []
        if "gpt-2" not in steps:
            parts.append(splitters.Split(tokenizers.Regex(steps[0]), "isolated"))
        parts.append(splitters.ByteLevel(add_prefix_space=False, use_regex="gpt-2" in steps))
        pairs = [merge.partition(" ")[::2] for merge in self.merges]
        backend = self._bpe(pairs, ignore_merges=whole_words)
        backend.pre_tokenizer, backend.decoder = splitters.Sequence(parts), tokenizers.decoders.ByteLevel()
        return backend

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        """Without merges, it joins the pair whose token scores highest."""
        by_score = sorted(range(len(self.tokens)), key=lambda number: -self.scores[number])
        pieces = [self.tokens[number] for number in by_score if self.types[number] == TokenType.NORMAL]
        pairs = [merge.partition(" ")[::2] for merge in self.merges] or [
            (piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, min(len(piece), 64))
        ]
        backend, normalizers, decoders = (
            self._bpe(pairs, byte_fallback=True),
            tokenizers.normalizers,
            tokenizers.decoders,
        )
        prefix = [normalizers.Prepend("▁")] if self.adds_space else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        joined = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*joined, decoders.Strip(" ", len(prefix))])
        return backend

    def _bpe(self, pairs: list[tuple[str, str]], **options: bool) -> tokenizers.Tokenizer:
        numbers = {token: number for number, token in enumerate(self.tokens)}
        merges = [(a, b) for a, b in pairs if a in numbers and b in numbers and a + b in numbers]
        return tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges, **options))


@dataclass(frozen=True)
class GgufTokenizer:
    """The templates run in Jinja, whoever splits the text."""

    vocabulary: Vocabulary
    split: Callable[[str, bool], list[int]]
    join: Callable[[list[int], bool], str]

    @property
    def bos_token_id(self) -> int | None:
        return self.vocabulary.ids.get("bos")

    @property
    def eos_token_id(self) -> int | None:
        return self.vocabulary.ids.get("eos")

    @property
    def chat_template(self) -> str | None:
        return self.vocabulary.templates.get("default")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.split(text, add_special_tokens)

    def decode(self, token_ids: Tokens, skip_special_tokens: bool = False) -> str:
        return self.join(list(token_ids), skip_special_tokens)

    def apply_chat_template(self, conversation: Any, *, tokenize: bool, **variables: Any) -> str:
        ids, tokens = self.vocabulary.ids, self.vocabulary.tokens
        named = {f"{name}_token": tokens[ids[name]] for name in ("bos", "eos") if name in ids}
        return apply_templates(self.vocabulary.templates, conversation, named | variables)
