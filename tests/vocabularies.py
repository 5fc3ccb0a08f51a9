"""Tiny random models of each family, with real vocabularies and real chat templates.

The vocabularies come from llama.cpp's source and from mistral-common, and are put back into the form in which each
family publishes its tokenizer. Neither has those of Gemma 3, OLMo 2, LFM2 or gpt-oss, so these borrow the tokens of a
relative and keep their own marks and their own way of splitting.
"""

import json
import os
import re
import shutil
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from tests import families, tiny
from woqtool.storage.gguf.header import read_header

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
MODELS = Path(SOURCE or ".", "models")

CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN3_5 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = "|".join(
    [
        *(rf"[^\r\n\p{{L}}\p{{N}}]?{word}{CONTRACTIONS}?" for word in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*",
        SPACES,
    ]
)


def keys_of(name):
    with (MODELS / f"ggml-vocab-{name}.gguf").open("rb") as file:
        return {key.removeprefix("tokenizer.ggml."): value for key, value in read_header(file, name)[0].items()}


def reference_ids(name):
    """Returns llama.cpp's test texts, each with the ids that the published tokenizer gave it."""
    texts = (MODELS / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = (MODELS / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    return {text: list(map(int, line.split())) for text, line in zip(texts, lines, strict=False)}


def byte_level(name, pattern=None, count=None, whole_words=False, nfc=False, digits=False):
    keys = keys_of(name)
    listed = [(token, kind) for token, kind in zip(keys["tokens"], keys["token_type"], strict=True)][:count]
    vocabulary = {token: number for number, (token, _) in enumerate(listed) if not token.startswith("[PAD")}
    pairs = [tuple(merge.split(" ")) for merge in keys["merges"]]
    merges = [pair for pair in pairs if all(part in vocabulary for part in (*pair, "".join(pair)))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=whole_words))
    steps = [pre_tokenizers.Digits(True)] if digits else []
    steps += [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")] if pattern else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    backend.normalizer, backend.decoder = normalizers.NFC() if nfc else None, decoders.ByteLevel()
    backend.add_special_tokens([token for token, kind in listed if kind == TokenType.CONTROL])
    return backend


def sentencepiece(pieces, merges, prefix):
    """`prefix` is "legacy" for a space before every piece of a text, "first" for Metaspace, or None."""
    vocabulary = {token: number for number, token in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if prefix == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend("▁")] * bool(prefix), normalizers.Replace(" ", "▁")]
        )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * bool(prefix)])
    return backend


def model_proto():
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto()


def save_proto(folder, pieces, scores, types):
    """Saves SentencePiece's own file, which the converter reads. Its token types are numbered as GGUF's are."""
    proto = model_proto()
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = proto.trainer_spec.BPE, True
    for piece, score, kind in zip(pieces, scores, types, strict=True):
        proto.pieces.add(piece=piece, score=score, type=TokenType.UNKNOWN if piece == "<unk>" else kind)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())


def scored(pieces, scores, prefix):
    merges = generate_merges({x: number for number, x in enumerate(pieces)}, dict(zip(pieces, scores, strict=True)))
    return sentencepiece(pieces, merges, prefix)


def llama2(folder):
    keys = keys_of("llama-spm")
    save_proto(folder, keys["tokens"], keys["scores"], keys["token_type"])
    (backend := scored(keys["tokens"], keys["scores"], "legacy")).add_special_tokens(["<unk>", "<s>"])
    return backend


def phi3(folder):
    backend = llama2(folder)
    backend.add_tokens([AddedToken("</s>", rstrip=True, normalized=False)])
    marks = keys_of("phi-3")["tokens"][32000:32011]
    backend.add_special_tokens([AddedToken(mark, rstrip=mark != "<|endoftext|>", normalized=False) for mark in marks])
    return backend


def mistral(folder):
    shutil.copyfile(
        resources.files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3",
        folder / "tokenizer.model",
    )
    (proto := model_proto()).ParseFromString((folder / "tokenizer.model").read_bytes())
    backend = scored([x.piece for x in proto.pieces], [x.score for x in proto.pieces], "first")
    for kinds, special in (((TokenType.UNKNOWN, TokenType.CONTROL), True), ((TokenType.USER_DEFINED,), False)):
        backend.add_tokens(
            [AddedToken(x.piece, special=special, normalized=False) for x in proto.pieces if x.type in kinds]
        )
    return backend


def tekken(_):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    return MistralConverter(str(resources.files("mistral_common") / "data/tekken_240911.json")).converted()


def gemma(renamed=None):
    keys = keys_of("gemma-4")
    pieces = [(renamed or {}).get(token, token) for token in keys["tokens"]]
    return keys, pieces, sentencepiece(pieces, [tuple(merge.split(" ")) for merge in keys["merges"]], None)


def gemma4(_):
    keys, pieces, backend = gemma()
    marks = (TokenType.CONTROL, TokenType.USER_DEFINED)
    backend.add_special_tokens([piece for piece, kind in zip(pieces, keys["token_type"], strict=True) if kind in marks])
    return backend


def gemma3(folder):
    """Returns Gemma 3's tokenizer, whose runs of white space, HTML tags and unused tokens are added but not special."""
    old = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
    old += ("<|tool>", "<tool|>", "<|think|>", "<|image|>", "<|audio|>", "<|video|>")
    renamed = {mark: f"<unused{9000 + number}>" for number, mark in enumerate(old)}
    keys, pieces, backend = gemma(renamed | {"<|turn>": "<start_of_turn>", "<turn|>": "<end_of_turn>"})
    types = [kind if kind == TokenType.BYTE else TokenType.NORMAL for kind in keys["token_type"]]
    save_proto(folder, pieces, [-float(number) for number in range(len(pieces))], types)
    backend.add_special_tokens(["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"])
    words = [*pieces[4:105], *pieces[107:238], *(x for x in pieces[238:] if re.fullmatch(r"\t+|<unused\d+>", x))]
    backend.add_tokens([AddedToken(word, normalized=False) for word in words])
    return backend


@dataclass(frozen=True)
class Published:
    model: str  # a key of families.MODELS, or of tiny.FAMILIES
    make: object  # takes the folder, and returns the backend
    template: str | None
    stops: tuple[str, ...]  # EOS comes first
    bos: str | None = None
    adds_bos: bool = False
    marks: tuple[str, ...] = ()  # special tokens that the vocabulary lacks
    words: tuple[str, ...] = ()  # added tokens that are not special
    reference: str | None = None  # the vocabulary in llama.cpp's source whose test texts apply
    pre: str = ""
    config: dict = field(default_factory=dict)


def qwen(model, template, name="qwen2", pattern=QWEN2):
    infill = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
    words = ("<tool_call>", "</tool_call>", *infill, "<tool_response>", "</tool_response>", "<think>", "</think>")
    stops = ("<|im_end|>", "<|endoftext|>")
    return Published(
        model, lambda _: byte_level(name, pattern, nfc=True), template, stops, words=words, reference=name, pre=name
    )


def llama3(_):
    return byte_level("llama-bpe", LLAMA3, whole_words=True)


CHATML = ("<|im_start|>", "<|im_end|>")
PUBLISHED = {
    "GPT-2": Published(
        "gpt2",
        lambda _: byte_level("gpt-2"),
        None,
        ("<|endoftext|>",),
        "<|endoftext|>",
        reference="gpt-2",
        config={"n_ctx": 128},
    ),
    "Llama 2": Published("llama", llama2, None, ("</s>",), "<s>", True, reference="llama-spm"),
    "Llama 3": Published(
        "llama",
        llama3,
        "meta-llama-Llama-3.1-8B-Instruct",
        ("<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"),
        "<|begin_of_text|>",
        True,
        ("<|python_tag|>",),
        reference="llama-bpe",
        pre="llama-bpe",
    ),
    "Mistral": Published(
        "mistral",
        mistral,
        "mistralai-Mistral-Nemo-Instruct-2407",
        ("</s>",),
        "<s>",
        True,
        config={"sliding_window": None},
    ),
    "Mixtral": Published("mixtral", mistral, None, ("</s>",), "<s>", True),
    "Ministral 3": Published(
        "ministral 3",
        tekken,
        "mistralai-Ministral-3-14B-Reasoning-2512",
        ("</s>",),
        "<s>",
        True,
        ("[ARGS]", "[THINK]", "[/THINK]"),
        pre="tekken",
    ),
    "Qwen2.5": qwen("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
    "Qwen3": qwen("qwen3-moe", "Qwen-Qwen3-0.6B"),
    "Qwen3.5": qwen("qwen3.5", "Qwen3.5-4B", "qwen35", QWEN3_5),
    "Phi-3": Published(
        "phi-3",
        phi3,
        "microsoft-Phi-3.5-mini-instruct",
        ("<|endoftext|>", "<|end|>", "<|assistant|>"),
        "<s>",
        reference="phi-3",
    ),
    "Gemma 3": Published("gemma 3", gemma3, "google-gemma-2-2b-it", ("<eos>", "<end_of_turn>"), "<bos>", True),
    "Gemma 4": Published(
        "gemma 4, experts",
        gemma4,
        "google-gemma-4-31B-it",
        ("<eos>", "<turn|>", "<|tool_response>"),
        "<bos>",
        reference="gemma-4",
    ),
    "Granite": Published(
        "granite",
        lambda _: byte_level("refact", digits=True),
        "ibm-granite-granite-3.3-2B-Instruct",
        ("<|end_of_text|>",),
        "<|end_of_text|>",
        marks=("<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"),
        reference="refact",
        pre="refact",
    ),
    "SmolLM3": Published(
        "smollm3",
        llama3,
        "HuggingFaceTB-SmolLM3-3B",
        ("<|im_end|>",),
        marks=CHATML,
        words=("<think>", "</think>", "<tool_call>", "</tool_call>"),
        reference="llama-bpe",
        pre="llama-bpe",
    ),
    "OLMo 2": Published(
        "olmo 2",
        lambda _: byte_level("llama-bpe", LLAMA3, 100_256),
        None,
        ("<|endoftext|>",),
        "<|endoftext|>",
        pre="dbrx",
    ),
    "LFM2": Published(
        "lfm2",
        llama3,
        "LFM2-8B-A1B",
        ("<|im_end|>",),
        "<|begin_of_text|>",
        True,
        (*CHATML, "<|tool_list_start|>", "<|tool_list_end|>", "<|tool_call_start|>", "<|tool_call_end|>"),
        pre="lfm2",
    ),
    "gpt-oss": Published(
        "gpt-oss",
        lambda _: byte_level("llama-bpe", O200K, 50_000),
        "openai-gpt-oss-120b",
        ("<|return|>", "<|endoftext|>", "<|call|>"),
        "<|startoftext|>",
        marks=("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"),
        pre="gpt-4o",
        config=families.PUBLISHED_GPT_OSS,
    ),
}


def save(name, folder):
    """Saves a tiny model with this family's tokenizer and template, and returns the tokenizer's backend."""
    row = PUBLISHED[name]
    folder.mkdir()
    backend = row.make(folder)
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([x for x in (*row.stops, *row.marks, row.bos) if x and x not in known])
    backend.add_tokens([AddedToken(word, normalized=False) for word in row.words])
    if row.adds_bos:
        special = [(row.bos, backend.token_to_id(row.bos))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{row.bos} $A", special_tokens=special)
    stops = list(map(backend.token_to_id, row.stops))
    size = {"vocab_size": -(-backend.get_vocab_size() // 32) * 32, "eos_token_id": stops[0], "bos_token_id": None}
    if row.model in families.MODELS:
        families.save(row.model, folder, **size, **row.config)
    else:
        tiny.save(row.model, folder, **size, **row.config)
    (folder / "chat_template.jinja").unlink()
    if row.template:
        shutil.copyfile(MODELS / "templates" / f"{row.template}.jinja", folder / "chat_template.jinja")
    backend.save(str(folder / "tokenizer.json"))
    added = backend.get_added_tokens_decoder()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": row.bos, "eos_token": row.stops[0]}
    settings["added_tokens_decoder"] = {number: token.__getstate__() for number, token in added.items()}
    settings["extra_special_tokens"] = [token.content for token in added.values() if token.special]
    settings["add_bos_token"] = row.adds_bos
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    (folder / "pre").write_text(row.pre)
    return backend
