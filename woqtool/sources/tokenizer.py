"""Loads a tokenizer through transformers, and makes it give the ids of the one that was published.

transformers rebuilds many tokenizers from its own class and only their vocabulary, and so may split text otherwise than
the model saw in training. The published tokenizer is tokenizer.json, else Mistral's tekken.json, else tokenizer.model.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers

from woqtool.tokenization.chat import chat_templates
from woqtool.tokenization.embedded import PUBLISHED, TEKKEN, adopt_pipeline, follow_published

SENTENCEPIECE = "tokenizer.model"
# Tokenizers differ on these: case, digits, runs of spaces, accents composed or not, other scripts, raw bytes.
VARIED_TEXT = (
    " Hello, World! I'M sure they've paid $1,234,567.89 (or 20260101x).\n\n\tdef f(x):\r\n        return x**2  # ok  \n"
    "Café cafe\u0301 ﬁne İstanbul Straße Привет, мир! 你好，世界。こんにちは 안녕 مرحبا नमस्ते 🙂👍🏽 \u200b\x07 "  # noqa: RUF001
)


def load_tokenizer(folder: Path, config: Any, files: Mapping[str, bytes]) -> tuple[Any, bool]:
    """Returns the tokenizer, and whether it differs from stock transformers'. `folder` holds the `files`."""
    import transformers

    from_tekken = TEKKEN in files and PUBLISHED not in files
    if from_tekken:
        tokenizer = _tekken(folder / TEKKEN)
    else:  # Without mistral_format=False, transformers takes another class if mistral-common is installed.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False
        )
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        corrected = False
    elif PUBLISHED in files:
        corrected = follow_published(backend, files)
    elif not from_tekken and (published := _sentencepiece(folder / SENTENCEPIECE, backend)):
        corrected = adopt_pipeline(backend, published)
        as_llama = type(tokenizer) in (transformers.LlamaTokenizer, transformers.PreTrainedTokenizerFast)
        if as_llama and b"add_bos_token" not in files.get("tokenizer_config.json", b""):
            tokenizer.add_bos_token = corrected = True  # llama.cpp and Llama's own code add BOS too.
    else:
        corrected = from_tekken
    if not tokenizer.chat_template and (templates := chat_templates(files)):
        tokenizer.chat_template = templates["default"] if set(templates) == {"default"} else templates
        corrected = backend is not None
    return tokenizer, corrected


def _tekken(path: Path) -> Any:
    """Loads tekken.json as a tokenizer that starts every text with BOS, as Mistral's own does."""
    from transformers import PreTrainedTokenizerFast
    from transformers.integrations.mistral.tokenizer import MistralConverter

    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    backend = MistralConverter(str(path)).converted()
    return PreTrainedTokenizerFast(tokenizer_object=backend, add_bos_token=True, **specials)


def _sentencepiece(path: Path, loaded: Tokenizer) -> Tokenizer | None:
    """Converts a SentencePiece model. Returns None if there is none, or if `loaded` gives its pieces other ids."""
    from google.protobuf.message import DecodeError
    from transformers.convert_slow_tokenizer import SentencePieceExtractor, SpmConverter

    try:
        proto = SentencePieceExtractor(str(path)).proto
    except (FileNotFoundError, DecodeError):  # Llama 3 has a tiktoken file under this name.
        return None
    pieces = list(enumerate(proto.pieces))
    if any(piece.type == piece.NORMAL and loaded.token_to_id(piece.piece) != number for number, piece in pieces):
        return None
    if proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM:
        vocabulary: Any = [(piece.piece, piece.score) for _, piece in pieces]
    else:
        vocabulary = {loaded.id_to_token(number): number for number, _ in pieces}
    tokenizer = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary)
    rules = proto.normalizer_spec
    if not rules.precompiled_charsmap and not rules.remove_extra_whitespaces and isinstance(vocabulary, dict):
        # This equivalent pipeline is the one that Llama 2 was published with, and a GGUF can hold it. The
        # user-defined pieces are added tokens already.
        prefix = [normalizers.Prepend("▁")] if rules.add_dummy_prefix else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
        tokenizer.model.ignore_merges = False
    return tokenizer
