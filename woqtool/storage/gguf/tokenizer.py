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
_CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_ASCII_PUNCTUATION = r"[!-/:-@\[-`{-~]"
# The steps of the byte-level tokenizers that woq reads, but doesn't write.
READ_SPLITTERS = {
    "deepseek-coder": ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}", "bytes"),
    "deepseek-llm": (
        "[\r\n]",
        rf"\s?[{_CASED_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",  # llama.cpp takes U+3000 for a space
        r"\s+\z",
        _CJK,
        r"\p{N}+",
        "bytes",
    ),
    "deepseek-v3": (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        _ASCII_PUNCTUATION + r"[A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
        "bytes",
    ),
}
# The other names under which llama.cpp splits text in the same way.
ALIASES = {
    "gpt-2": "phi-2 gigachat mellum exaone4 mpt olmo jais trillion granite-docling",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    "qwen2": "deepseek-r1-qwen kormo megrez stablelm2 hunyuan",
    "dbrx": "smaug-bpe",
    "tekken": "pixtral",
    "gpt-4o": "llama4",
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
