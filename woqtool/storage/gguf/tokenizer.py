"""The pre-tokenizers that llama.cpp implements. A GGUF selects one by name."""

from collections.abc import Mapping
from typing import Any

from woqtool.base.errors import Unsupported

SENTENCEPIECE = "default"
GEMMA4 = "gemma4"  # SentencePiece tokens that are merged by a list of merges, and not by scores
# The pieces of the published regular expressions, which must be matched to the character.
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LOWER_WORD, _UPPER_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = f"{_CONTRACTION}|{_LEAD}" + r"\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_REST_WITH_SLASH = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
_TEKKEN = f"{_LOWER_WORD}|{_UPPER_WORD}|" + r"\p{N}" + _REST_WITH_SLASH
_GPT4O = f"{_LOWER_WORD}{_CONTRACTION}?|{_UPPER_WORD}{_CONTRACTION}?|" + r"\p{N}{1,3}" + _REST_WITH_SLASH
_QWEN3_5 = f"{_CONTRACTION}|{_LEAD}" + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
# llama.cpp's name for each byte-level tokenizer, by its pre-tokenizer's steps and by its `ignore_merges`.
SPLITTERS = {
    (("gpt-2", "bytes"), False): "gpt-2",
    (("digits", "gpt-2", "bytes"), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _REST, "bytes"), True): "llama-bpe",
    ((_WORDS + r"\p{N}" + _REST, "bytes"), False): "qwen2",
    ((_WORDS + r"\p{N}{1,3}" + _REST, "bytes"), False): "dbrx",
    ((_QWEN3_5, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_GPT4O, "bytes"), False): "gpt-4o",
    ((_GPT4O, "bytes"), True): "gpt-4o",  # Its merges can build every word, so `ignore_merges` changes nothing.
}
# The other names under which llama.cpp splits text in the same way.
ALIASES = {
    "gpt-2": "phi-2 gigachat mellum exaone4 mpt olmo jais trillion granite-docling",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    "qwen2": "deepseek-r1-qwen kormo megrez stablelm2 hunyuan",
    "dbrx": "smaug-bpe",
    "tekken": "pixtral",
}


def parts_of(component: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """Returns the steps of a normalizer or a pre-tokenizer in tokenizer.json, with any sequences flattened."""
    if not component:
        return []
    inner = component.get("pretokenizers", component.get("normalizers"))
    return [component] if inner is None else [part for each in inner for part in parts_of(each)]


def _steps(part: Mapping[str, Any]) -> list[str]:
    """Returns one step of a pre-tokenizer in the terms of the keys of SPLITTERS."""
    match part:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt-2", "bytes"] if part.get("use_regex", True) else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return [pattern]  # This equals "Isolated", since each known pattern matches every character.
    return ["unknown"]


def tokenizer_kind(tokenizer: Mapping[str, Any]) -> str:
    """Returns llama.cpp's name for the way in which a tokenizer.json splits text. Raises Unsupported rather than guess,
    since a GGUF with the wrong name loads and silently gives other tokens."""
    model = tokenizer.get("model") or {}
    if model.get("type") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsupported("a tokenizer that is not plain BPE" if model else "a model without a tokenizer")
    splitters, normalizers = parts_of(tokenizer.get("pre_tokenizer")), parts_of(tokenizer.get("normalizer"))
    if model.get("byte_fallback"):
        if any("▁" in part.values() for part in normalizers):  # Then no space is left to split at.
            splitters = [part for part in splitters if part.get("pattern") != {"String": " "}]
        spaces = [part for part in splitters + normalizers if "▁" in part.values()]
        if spaces and len(spaces) == len(splitters + normalizers) and not any(part.get("split") for part in spaces):
            return SENTENCEPIECE
    elif not model.get("merges"):  # llama.cpp needs the key of merges, and the gguf package writes no empty list.
        raise Unsupported("a byte-level tokenizer without merges")
    elif all(part["type"] == "NFC" for part in normalizers):
        steps = tuple(step for part in splitters for step in _steps(part))
        if kind := SPLITTERS.get((steps, bool(model.get("ignore_merges")))):
            return kind
    raise Unsupported("this tokenizer's way of splitting text")
