"""A checkpoint's tokenizer and chat template, without transformers."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import tokenizers
from tokenizers import pre_tokenizers

from woqtool.base.errors import InputError, first_line
from woqtool.base.text import json_in
from woqtool.tokenization.chat import chat_templates
from woqtool.tokenization.interface import Tokens

PUBLISHED = "tokenizer.json"
TEKKEN = "tekken.json"  # Mistral's own tokenizer file
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
PIPELINE = ("normalizer", "pre_tokenizer", "model", "decoder")


def adopt_pipeline(backend: tokenizers.Tokenizer, other: tokenizers.Tokenizer) -> bool:
    """Makes `backend` split text as `other` does, keeping its own added tokens and BOS. Returns whether it changed."""

    def state(tokenizer: tokenizers.Tokenizer, part: str) -> bytes | None:
        component = getattr(tokenizer, part)
        return None if component is None else component.__getstate__()

    differing = [part for part in PIPELINE if state(backend, part) != state(other, part)]
    for part in differing:
        setattr(backend, part, getattr(other, part))
    return bool(differing)


def follow_published(backend: tokenizers.Tokenizer, files: Mapping[str, bytes]) -> bool:
    """Makes `backend` split text as the model's tokenizer.json does, and returns whether it changed. If there is a
    tekken.json, its regular expression is used, since Mistral's copy of it in tokenizer.json may be wrong."""
    published = tokenizers.Tokenizer.from_buffer(files[PUBLISHED].removeprefix(codecs.BOM_UTF8))
    if TEKKEN in files and isinstance(published.pre_tokenizer, pre_tokenizers.Sequence):
        pattern = tokenizers.Regex(json_in(files, TEKKEN)["config"]["pattern"])
        published.pre_tokenizer[0] = pre_tokenizers.Split(pattern, "isolated")
    return adopt_pipeline(backend, published)


@dataclass(eq=False, repr=False)
class EmbeddedTokenizer:
    """The tokenizer whose files a checkpoint embeds. The files are parsed on first use."""

    label: str
    files: Mapping[str, bytes]  # as the model published them
    resolved: Mapping[str, bytes]  # as transformers loaded them
    is_rebuilt: bool = False  # Older checkpoints hold transformers' rebuilt tokenizer, which may split differently.

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        if PUBLISHED not in self.resolved:
            raise InputError(f"{self.label} has no tokenizer files. Save the tokenizer beside the float model.")
        try:
            backend = tokenizers.Tokenizer.from_buffer(self.resolved[PUBLISHED])
            if self.is_rebuilt:
                follow_published(backend, self.files)
        except Exception as error:
            raise InputError(f"The tokenizer of {self.label} can't be read: {first_line(error)}.") from error
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        return chat_templates(self.files)

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @cached_property
    def special_tokens_map(self) -> dict[str, str]:
        """The special tokens' texts, by names such as `bos_token`. Where the tokenizer's files name no BOS or EOS, they
        rely on the default of their transformers class, whose id is in config.json."""
        settings = json_in(self.files, "special_tokens_map.json", self.label)
        settings |= json_in(self.files, "tokenizer_config.json", self.label)
        config, tokens = json_in(self.resolved, "config.json", self.label), {}
        for name in SPECIAL_TOKENS:
            value, number = settings.get(name), config.get(f"{name}_id")
            if name not in settings and name in ("bos_token", "eos_token") and isinstance(number, int) and number >= 0:
                value = self.backend.id_to_token(number)
            tokens[name] = value.get("content") if isinstance(value, dict) else value
        return {name: token for name, token in tokens.items() if token}

    @property
    def bos_token_id(self) -> int | None:
        return self.special_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self.special_id("eos_token")

    def special_id(self, name: str) -> int | None:
        return self.backend.token_to_id(text) if (text := self.special_tokens_map.get(name)) else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, token_ids: Tokens, skip_special_tokens: bool = False) -> str:
        return self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
