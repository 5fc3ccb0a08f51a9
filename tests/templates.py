"""Published chat templates from llama.cpp's source, and small tokenizers that have a template's marks."""

import os
import re
from pathlib import Path

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from woqtool.tokenization.chat_format import ChatFormat
from woqtool.tokenization.embedded import EmbeddedTokenizer

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
PUBLISHED = sorted(path.stem for path in Path(SOURCE, "models/templates").glob("*.jinja")) if SOURCE else []
MARK = re.compile(r"<[|\uff5c][^\s<>'{}]+>|</?[a-z_:]+\|?>|\[/?[A-Z_]{4,}]")


def published(name):
    if not SOURCE:
        pytest.skip("needs the templates in llama.cpp's source: set LLAMA_CPP_SOURCE")
    return Path(SOURCE, f"models/templates/{name}.jinja").read_text(encoding="utf-8")


def byte_level():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "\u0120a", "\u0120<", ">\u010a"]
    merges = [("\u0120", "a"), ("\u0120", "<"), (">", "\u010a")]
    backend = tokenizers.Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def sentencepiece(prefix):
    """`prefix` says where a space is put: `first`, `always`, or `normalizer` as in Llama 2's published tokenizer."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581a<", "\u2581a", "\u2581<"]
    merges = [("\u2581", "a"), ("\u2581", "<")]
    model = models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    if prefix == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    return backend


def chat_format(template, backend):
    files = {"chat_template.jinja": template.encode()}
    files["tokenizer_config.json"] = b'{"bos_token": "<s>", "eos_token": "</s>"}'
    tokenizer = EmbeddedTokenizer("model", files, {"tokenizer.json": backend.to_str().encode()})
    return ChatFormat(tokenizer, files, ()), tokenizer


def with_own_marks(template):
    """Returns the format, its tokenizer and its marks, of which only those with a bar are flagged as special."""
    marks, backend = sorted({"<s>", "</s>", *MARK.findall(template)}), byte_level()
    backend.add_tokens([AddedToken(mark, special="|" in mark or mark in ("<s>", "</s>")) for mark in marks])
    return *chat_format(template, backend), marks
