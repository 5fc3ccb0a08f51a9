"""The task `fidelity`: divergence from the float model at every position of a text."""

from pathlib import Path
from typing import TYPE_CHECKING

from woqtool.base.errors import InputError
from woqtool.data.files import read_text
from woqtool.engines.interface import Engine
from woqtool.evaluation import divergence
from woqtool.evaluation.batching import Shard, part_of
from woqtool.evaluation.divergence import Divergences, Passage, Reference
from woqtool.evaluation.scores import RECORD_CHARACTERS
from woqtool.tokenization.interface import Tokenizer, added_prefix, leading_tokens

if TYPE_CHECKING:
    from woqtool.evaluation.settings import EvalSettings

WINDOW_TOKENS = 256
MAX_TOKENS = 2_000_000
MAX_CHARACTERS = 16 * MAX_TOKENS  # A longer text is taken to be over MAX_TOKENS without being tokenized.


def default_text() -> str:
    return Path(__file__).with_name("fidelity.txt").read_text(encoding="utf-8")


def read(path: Path | None, limit: int | None) -> str:
    text = default_text() if path is None else read_text(path)
    if not text.strip():
        raise InputError(f"{path} holds no text. Give a file with some.")
    if limit is None and len(text) > MAX_CHARACTERS:
        raise _too_long()
    return text


def _too_long() -> InputError:
    return InputError(f"fidelity takes from 1 to {MAX_TOKENS:,} tokens. Give another text, or a lower --limit.")


def _estimated_tokens(text: str, tokenizer: Tokenizer) -> float:
    """Estimates from a hundred samples, since tokenizing takes a kilobyte and a few microseconds for each token."""
    pieces = [text[start : start + 500] for start in range(0, len(text), max(len(text) // 100, 500))]
    tokens = sum(len(tokenizer.encode(piece, add_special_tokens=False)) for piece in pieces)
    return tokens * len(text) / max(sum(map(len, pieces)), 1)


def make_windows(text: str, tokenizer: Tokenizer, size: int, limit: int | None) -> list[list[int]]:
    """Cuts a text into consecutive windows of `size` tokens. Each starts with BOS if the tokenizer adds one."""
    prefix = added_prefix(tokenizer)
    step = size - len(prefix)
    wanted = min(limit * step, MAX_TOKENS + 1) if limit else MAX_TOKENS + 1
    if wanted > MAX_TOKENS and _estimated_tokens(text, tokenizer) > 1.1 * MAX_TOKENS:
        raise _too_long()
    tokens = leading_tokens(text, tokenizer, wanted)
    if not tokens or len(tokens) > MAX_TOKENS:
        raise _too_long()
    return [prefix + tokens[start : start + step] for start in range(0, len(tokens), step)]


def measure(
    text: str, engine: Engine, reference: Reference, settings: "EvalSettings", context: int | None, shard: Shard
) -> Divergences:
    passages = part_of(_passages(text, reference, settings, context), shard)
    return divergence.measure("fidelity", passages, engine, reference, settings.batch_size)


def _passages(text: str, reference: Reference, settings: "EvalSettings", context: int | None) -> list[Passage]:
    tokenizer = reference.engine.tokenizer
    size = context or min(WINDOW_TOKENS, reference.engine.max_context or WINDOW_TOKENS)
    windows = make_windows(text, tokenizer, size, None if settings.spread else settings.limit_of("fidelity"))
    chosen = {place: windows[place] for place in settings.places("fidelity", len(windows))}
    return [
        Passage(ids, ids, len(ids), {"passage": place, "prompt": tokenizer.decode(ids)[-RECORD_CHARACTERS:]})
        for place, ids in chosen.items()
    ]
