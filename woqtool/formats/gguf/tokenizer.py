"""A tokenizer as GGUF holds it. llama.cpp has its own code for splitting text, and picks it by a name."""

import re
from collections.abc import Mapping
from typing import Any

from woqtool.engine.interface import added_prefix
from woqtool.engine.tokenizer import EmbeddedTokenizer
from woqtool.errors import Unsupported
from woqtool.progress import notice
from woqtool.text import some_of

SENTENCEPIECE = "default"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5 = (
    _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the steps that split a text, and by whether a whole word in the vocabulary skips the merges.
SPLITTERS = {
    (("gpt-2", "bytes"), False): "gpt-2",
    (("digits", "gpt-2", "bytes"), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _REST, "bytes"), True): "llama-bpe",
    ((_WORDS + r"\p{N}" + _REST, "bytes"), False): "qwen2",
    ((_WORDS + r"\p{N}{1,3}" + _REST, "bytes"), False): "dbrx",
    ((_QWEN3_5, "bytes"), False): "qwen35",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_GPT4O, "bytes"), False): "gpt-4o",
    ((_GPT4O, "bytes"), True): "gpt-4o",  # its merges reach every word
}
# llama.cpp's other names for the same.
ALIASES = {
    "gpt-2": "phi-2 gigachat mellum exaone4 mpt olmo jais trillion",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
    "qwen2": "deepseek-r1-qwen kormo megrez stablelm2 hunyuan",
    "dbrx": "smaug-bpe",
    "tekken": "pixtral",
}
# Among the tokens that llama.cpp takes for the end of generation by their text alone.
KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<end_of_turn>")


def _parts(component: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    if not component:
        return []
    inner = component.get("pretokenizers", component.get("normalizers"))
    return [component] if inner is None else [part for each in inner for part in _parts(each)]


def _steps(part: Mapping[str, Any]) -> list[str]:
    match part:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["gpt-2", "bytes"] if part.get("use_regex", True) else ["bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return [pattern]  # the same, since each of the patterns here matches every character
    return ["unknown"]


def tokenizer_kind(tokenizer: Mapping[str, Any]) -> str:
    """llama.cpp's name for its way of splitting. A wrong one would load, and give other tokens."""
    model = tokenizer.get("model") or {}
    if model.get("type") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsupported("a tokenizer that is not plain BPE" if model else "a model without a tokenizer")
    splitters, normalizers = _parts(tokenizer.get("pre_tokenizer")), _parts(tokenizer.get("normalizer"))
    if model.get("byte_fallback"):
        if any("▁" in part.values() for part in normalizers):  # which leaves no space to split at
            splitters = [part for part in splitters if part.get("pattern") != {"String": " "}]
        spaces = [part for part in splitters + normalizers if "▁" in part.values()]
        if spaces and len(spaces) == len(splitters + normalizers) and not any(part.get("split") for part in spaces):
            return SENTENCEPIECE
    elif all(part["type"] == "NFC" for part in normalizers):
        steps = tuple(step for part in splitters for step in _steps(part))
        if kind := SPLITTERS.get((steps, bool(model.get("ignore_merges")))):
            return kind
    raise Unsupported("this tokenizer's way of splitting text")


def add_tokenizer(
    writer: Any, described: Mapping[str, Any], tokenizer: EmbeddedTokenizer, size: int, stops: list[int]
) -> None:
    """`described` is its tokenizer.json, and `size` the embedding's rows."""
    from gguf import TokenType

    kind, model = tokenizer_kind(described), described["model"]
    tokens, types = [f"[PAD{number}]" for number in range(size)], [TokenType.UNUSED] * size
    entries = [(text, number, TokenType.NORMAL) for text, number in model["vocab"].items()]
    if kind == SENTENCEPIECE:
        single_bytes = {f"<0x{byte:02X}>" for byte in range(256)}
        entries = [(text, number, TokenType.BYTE if text in single_bytes else old) for text, number, old in entries]
    for added in described["added_tokens"]:
        entries.append(
            (added["content"], added["id"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
        )
    for text, number, token_type in entries:
        if number < size:
            tokens[number], types[number] = text, token_type
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    writer.add_tokenizer_model("llama" if kind == SENTENCEPIECE else "gpt2")
    writer.add_tokenizer_pre(kind)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if kind == SENTENCEPIECE:  # it joins the pair whose token scores highest
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokens[tokenizer.encode("a", add_special_tokens=False)[0]].startswith("▁"))
        if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
            writer.add_unk_token_id(unknown)
    else:
        writer.add_token_merges([" ".join(merge) for merge in merges])

    prefix = added_prefix(tokenizer)
    first = prefix[0] if prefix else tokenizer.bos_token_id
    if first is not None:
        writer.add_bos_token_id(first)
    if (pad := tokenizer.special_id("pad_token")) is not None and pad < size:
        writer.add_pad_token_id(pad)
    _add_stops(
        writer, tokens, [token for token in (tokenizer.eos_token_id, *stops) if token is not None and token < size]
    )
    writer.add_add_bos_token(bool(prefix))
    writer.add_add_eos_token(tokenizer.encode("a")[-1] == tokenizer.eos_token_id)
    if templates := tokenizer.chat_templates:
        _add_templates(writer, templates)


def _add_stops(writer: Any, tokens: list[str], stops: list[int]) -> None:
    """The first is EOS. llama.cpp finds the usual ends of a turn and of a message by their text, and naming another
    token for one would displace that. So those keys serve only for stop tokens that it wouldn't know."""
    if not stops:
        return
    writer.add_eos_token_id(stops[0])
    unknown = [token for token in dict.fromkeys(stops) if token != stops[0] and tokens[token] not in KNOWN_STOPS]
    for add, token in zip((writer.add_eom_token_id, writer.add_eot_token_id), unknown, strict=False):
        add(token)
    if lost := [tokens[token] for token in unknown[2:]]:
        notice(f"GGUF has no room for the stop tokens {some_of(lost)}. Give them to llama.cpp as stop strings.")


def _add_templates(writer: Any, templates: Mapping[str, str]) -> None:
    """The gguf package would list the names in another order at each run."""
    from gguf import Keys

    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name != "default"}
    for name, text in named.items():
        writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name), text)
    writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, list(named))
    writer.add_chat_template(templates.get("default", ""))
