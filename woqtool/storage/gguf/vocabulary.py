"""Predicts how llama.cpp interprets a GGUF's tokenizer keys, and builds a tokenizer that does the same."""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from woqtool.base.errors import Unsupported
from woqtool.storage.gguf import token_rules as rules
from woqtool.storage.gguf.header import damaged, typed_key, typed_list
from woqtool.storage.gguf.tables import constants
from woqtool.storage.gguf.tokenizer import ALIASES, GEMMA4, READ_SPLITTERS, SENTENCEPIECE, SPLITTERS
from woqtool.tokenization.interface import Tokens

if TYPE_CHECKING:
    from woqtool.storage.gguf.reader import GgufFile
    from woqtool.storage.gguf.token_keys import SourceVocabulary

TokenType = constants.TokenType
PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
NAME = "general.name"
ID_KEY = re.compile(rf"{re.escape(PREFIX)}(.*)_token_id", re.DOTALL)
BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
STARTS_WITH_BOS = (SENTENCEPIECE, "llama-bpe", "tekken")  # the splitters that add BOS if add_bos_token is absent
HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)  # the types that llama.cpp leaves out of an answer
ADDED = (*HIDDEN, TokenType.USER_DEFINED)  # the types that llama.cpp looks for in a text before it splits the rest
# The ids that llama.cpp assumes for each kind of tokenizer where their keys are absent.
DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
OLD_ID_NAMES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
# Byte-level BPE spells the printable bytes as themselves, and the others as the characters from U+0100 on.
_BYTE_OF_CHARACTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))
# The keys under PREFIX that this file interprets, beside those of tokens' ids.
READ_KEYS = """model pre tokens token_type scores merges add_bos_token add_eos_token add_space_prefix
    metaspace.prepend_scheme suppress_tokens""".split()  # noqa: SIM905
# The keys that llama.cpp ignores, or reads only for other kinds of tokenizer or when it decodes a whole text.
IDLE_KEYS = """token_type_count add_sep_token add_unknown_token add_padding_token add_mask_token eos_token_ids
    remove_extra_whitespaces precompiled_charsmap clean_spaces normalizer.nfc normalizer.lowercase
    normalizer.strip_accents""".split()  # noqa: SIM905
MOST_CUTS = 64  # SentencePiece's tokens are far shorter than this.


def bytes_of_piece(piece: str, is_byte_level: bool) -> bytes:
    """Returns the bytes that an ordinary token stands for."""
    if is_byte_level:
        return piece.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")
    return piece.replace("▁", " ").encode()


def templates_in(keys: Mapping[str, Any], label: str) -> dict[str, str]:
    """Returns the chat templates by name. The template for an ordinary conversation is named `default`."""
    names = {key.removeprefix(TEMPLATE)[1:] or "default": key for key in keys if f"{key}.".startswith(f"{TEMPLATE}.")}
    return {name: text for name, key in names.items() if (text := typed_key(keys, key, str, label))}


class Vocabulary:
    """A GGUF's tokenizer keys, with the defaults and rules that llama.cpp applies to them."""

    def __init__(self, holder: "GgufFile | SourceVocabulary") -> None:
        keys, label = holder.keys, holder.label

        def key(name: str, kind: type[Any]) -> Any:
            return typed_key(keys, PREFIX + name, kind, label)

        self.tokens, self.merges = (typed_list(keys, PREFIX + name, (str,), label) for name in ("tokens", "merges"))
        count = len(self.tokens)
        self.types = typed_list(keys, PREFIX + "token_type", (int,), label) or [TokenType.NORMAL] * count
        self.scores = typed_list(keys, PREFIX + "scores", (int, float), label) or [0.0] * count
        if not count == len(self.types) == len(self.scores):
            raise damaged(label, "its tokens, their types and their scores don't go together")
        self.model, self._pre = key("model", str), key("pre", str)
        self.splitter = _splitter(self.model, self._pre)
        self.stated_ids: dict[str, int] = {}  # by NAME, the valid ids that the keys NAME_token_id give
        for name in keys:
            found = ID_KEY.fullmatch(name)
            if found and (number := typed_key(keys, name, int, label)) is not None and 0 <= number < count:
                self.stated_ids[found[1]] = number
        ids = [*DEFAULT_IDS.get(self.model, {}).items(), *self.stated_ids.items()]
        self.ids = {OLD_ID_NAMES.get(name, name): number for name, number in ids if number < count}
        adds_bos = key("add_bos_token", bool)
        self.adds_bos = self.splitter == GEMMA4 or (self.splitter in STARTS_WITH_BOS if adds_bos is None else adds_bos)
        self.adds_eos = bool(key("add_eos_token", bool))
        # `adds_space` puts a space after every added token too, and `starts_with_space` only at the start of a text.
        self.adds_space = key("add_space_prefix", bool) is not False and self.model == "llama"
        self.starts_with_space = key("metaspace.prepend_scheme", str) == "first" and self.model != "llama"
        model_name = typed_key(keys, NAME, str, label) or ""
        self.has_phi3_name = bool(rules.PHI3_NAME.search(model_name))
        is_modern_bert = rules.MODERN_BERT_NAME.search(model_name) and not self.has_phi3_name
        # The tokens that swallow the white space before them.
        self.strips_before = self._ids_of(["[MASK]"]) if is_modern_bert else []
        self.templates = templates_in(keys, label)
        own = [name.removeprefix(PREFIX) for name in keys if name.startswith(PREFIX) and not ID_KEY.fullmatch(name)]
        self.unknown_keys = [PREFIX + name for name in own if name not in (*READ_KEYS, *IDLE_KEYS)]

    def behaves_as(self, other: "Vocabulary") -> bool:
        """Whether the two vocabularies agree in every key by which llama.cpp splits text, prints tokens and stops."""
        names = "model _pre tokens types scores merges ids adds_space starts_with_space has_phi3_name strips_before"
        return all(getattr(self, name) == getattr(other, name) for name in names.split())

    @cached_property
    def id_of(self) -> dict[str, int]:
        return dict(zip(self.tokens, itertools.count()))

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        ids = self._infill_ids | self.ids
        stops = {*self._ids_of(rules.STOPS), *(ids[name] for name in rules.STOP_KEYS if name in ids)}
        return frozenset(stops.difference(self._ids_of(rules.false_stops({self.tokens[x] for x in stops}))))

    @cached_property
    def applied_types(self) -> list[int]:
        """The tokens' types, once llama.cpp has changed those that it knows by their text."""
        types = list(self.types)
        for number in (*self._ids_of(rules.STOPS), *self._infill_ids.values()):
            types[number] = TokenType.CONTROL
        for number in self._ids_of(rules.ALWAYS_PRINTED):
            types[number] = TokenType.USER_DEFINED
        for text, kind in (("<|end|>", TokenType.USER_DEFINED), ("</s>", TokenType.NORMAL)):
            if text in self.id_of and self.id_of[text] not in self.stop_tokens:
                types[self.id_of[text]] = kind
        return types

    @cached_property
    def strips_after(self) -> frozenset[int]:
        """The tokens that swallow the white space after them."""
        return frozenset(self.added if self.has_phi3_name else ()).difference(self._ids_of(rules.PHI3_KEEPS_SPACE))

    @cached_property
    def added(self) -> list[int]:
        """The tokens that llama.cpp looks for in a text before it splits the rest."""
        kinds = set(map(int, ADDED))
        return [number for number, kind in enumerate(self.applied_types) if kind in kinds]

    def printed(self) -> list[bytes]:
        """Returns the bytes that each token adds to an answer."""
        return list(map(self._piece, self.tokens, self.applied_types))

    def _piece(self, token: str, kind: int) -> bytes:
        if kind == TokenType.NORMAL:
            return bytes_of_piece(token, self.splitter not in (SENTENCEPIECE, GEMMA4))
        if kind == TokenType.BYTE:
            return BYTE_TOKENS.get(token, b"")
        return token.encode() if kind == TokenType.USER_DEFINED else b""

    def with_bos_and_eos(self, tokens: list[int]) -> list[int]:
        """Returns a text's tokens with the BOS and EOS that llama.cpp adds, if any."""
        first = [self.ids["bos"]] if self.adds_bos and "bos" in self.ids else []
        last = [self.ids["eos"]] if self.adds_eos and "eos" in self.ids else []
        return first + tokens + last

    def rebuilt(self) -> "GgufTokenizer":
        """Returns a tokenizer that splits text as llama.cpp would. Raises Unsupported for an unknown splitter."""
        if self.model in ("gpt2", GEMMA4) and not self.merges:
            raise Unsupported("a tokenizer without merges")
        backend = self._sentencepiece() if self.splitter in (SENTENCEPIECE, GEMMA4) else self._byte_level()
        backend.add_tokens(list(self.added_tokens().values()))

        def encode(text: str, add_special_tokens: bool) -> list[int]:
            tokens = backend.encode(text).ids
            if self.starts_with_space and tokens and self.applied_types[tokens[0]] not in ADDED and text[0] != " ":
                tokens = backend.encode(f"▁{text}").ids
            return self.with_bos_and_eos(tokens) if add_special_tokens else tokens

        return GgufTokenizer(self, encode, self._join, backend)

    def _join(self, tokens: list[int], skip_special_tokens: bool) -> str:
        """Decodes as llama.cpp does. An id beyond the vocabulary gives no text."""
        entries = [(self.tokens[x], self.applied_types[x]) for x in tokens if x < len(self.tokens)]
        shown = () if skip_special_tokens else HIDDEN
        text = b"".join(token.encode() if kind in shown else self._piece(token, kind) for token, kind in entries)
        return text.removeprefix(b" " * self.adds_space).decode(errors="replace")

    def added_tokens(self) -> dict[int, tokenizers.AddedToken]:
        return {number: self._added_token(number) for number in self.added}

    @cached_property
    def _infill_ids(self) -> dict[str, int]:
        """The fill-in-the-middle tokens that llama.cpp finds by their text, because no key names them."""
        unnamed = {name: texts.split() for name, texts in rules.INFILL_TOKENS.items() if name not in self.ids}
        return {name: found[0] for name, texts in unnamed.items() if (found := self._ids_of(texts))}

    def _ids_of(self, texts: Iterable[str]) -> list[int]:
        return [self.id_of[text] for text in texts if text in self.id_of]

    def _added_token(self, number: int) -> tokenizers.AddedToken:
        flags = {"lstrip": number in self.strips_before, "rstrip": number in self.strips_after, "normalized": False}
        return tokenizers.AddedToken(self.tokens[number], special=self.applied_types[number] in HIDDEN, **flags)

    def _byte_level(self) -> tokenizers.Tokenizer:
        known = {name: key for key, name in SPLITTERS.items()} | {x: (y, False) for x, y in READ_SPLITTERS.items()}
        if self.splitter not in known:
            raise Unsupported(f"its way of splitting text, {self.splitter[:80]}")
        steps, whole_words = known[self.splitter]
        parts: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if "digits" in steps else []
        patterns = [step for step in steps if step not in ("digits", "gpt-2", "bytes")]
        parts += [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        parts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="gpt-2" in steps))
        backend = self._bpe((merge.partition(" ")[::2] for merge in self.merges), ignore_merges=whole_words)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(parts), decoders.ByteLevel()
        return backend

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        """Builds a BPE whose merges follow the scores, since llama.cpp joins the pair whose token scores highest. Only
        for Gemma 4 does it read a list of merges."""
        if self.splitter == GEMMA4:
            pairs = (merge.partition(" ")[::2] for merge in self.merges)
        else:
            by_score = sorted(range(len(self.tokens)), key=self.scores.__getitem__, reverse=True)
            pieces = map(self.tokens.__getitem__, by_score)
            pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, min(len(piece), MOST_CUTS)))
        backend = self._bpe(pairs, byte_fallback=True)
        prefix = [normalizers.Prepend("▁")] if self.adds_space else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        joined = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*joined, decoders.Strip(" ", len(prefix))])
        return backend

    def _bpe(self, pairs: Iterable[tuple[str, str]], **options: bool) -> tokenizers.Tokenizer:
        id_of = self.id_of
        merges = [pair for pair in pairs if pair[0] in id_of and pair[1] in id_of and pair[0] + pair[1] in id_of]
        return tokenizers.Tokenizer(tokenizers.models.BPE(id_of, merges, **options))


def _splitter(model: str | None, named: str | None) -> str:
    """Returns woq's name for the way in which llama.cpp splits text, given the keys `model` and `pre`."""
    if model != "gpt2":
        return {"llama": SENTENCEPIECE, GEMMA4: GEMMA4}.get(model or "", f"the model {model}")
    usual = next((name for name, others in ALIASES.items() if named in others.split()), named)
    return "llama.cpp's fallback" if usual is None or usual == SENTENCEPIECE else usual


class GgufTokenizer:
    """A GGUF's tokenizer. llama.cpp or `tokenizers` supplies `split` and `join`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        split: Callable[[str, bool], list[int]],
        join: Callable[[list[int], bool], str],
        backend: tokenizers.Tokenizer | None = None,
    ) -> None:
        self._split, self._join, self.backend = split, join, backend
        self.added_tokens_decoder: dict[int, tokenizers.AddedToken] = {}
        ids = {name: vocabulary.ids[name] for name in ("bos", "eos") if name in vocabulary.ids}
        self.bos_token_id, self.eos_token_id = ids.get("bos"), ids.get("eos")
        self.special_tokens_map = {f"{name}_token": vocabulary.tokens[number] for name, number in ids.items()}
        self.chat_templates = vocabulary.templates
        self.chat_template = vocabulary.templates.get("default")

    def for_chats(self, vocabulary: Vocabulary) -> "GgufTokenizer":
        """Lists the added tokens as transformers' tokenizers do, so that `Marks` guards them without a backend."""
        self.added_tokens_decoder = vocabulary.added_tokens()
        return self

    def encode(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool = False) -> list[int]:
        """With `split_special_tokens`, the text is cut within each added token, which `split` then can't find."""
        pieces = [text]
        for token in self.added_tokens_decoder.values() if split_special_tokens else ():
            if len(token.content) > 1 and token.content in text:
                inside = f"(?<={re.escape(token.content[0])})(?={re.escape(token.content[1:])})"
                pieces = [part for piece in pieces for part in re.split(inside, piece)]
        return [token for piece in pieces for token in self._split(piece, add_special_tokens)]

    def decode(self, token_ids: Tokens, skip_special_tokens: bool = False) -> str:
        return self._join(list(token_ids), skip_special_tokens)
