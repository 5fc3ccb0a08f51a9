"""`--calibration self`: text that the model writes itself, so that it fits the model's languages and chat format."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from woqtool.base.cache import Cache, small_file_digests
from woqtool.base.errors import MachineError
from woqtool.base.files import require_disk
from woqtool.base.progress import notice, progress
from woqtool.base.text import human_bytes
from woqtool.calibration.text import bundled_documents
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.engines.interface import Decoding, Engine
from woqtool.engines.sampling import Sampling
from woqtool.pipeline.effort import COPY_WIDTHS
from woqtool.pipeline.plan import plan_checkpoint
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.write import PlannedFile, write_files
from woqtool.runtime.hardware import available_memory, require_memory
from woqtool.runtime.options import Runtime, RuntimeOptions
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.tokenization.chat import FIXED_DATE, render_chat
from woqtool.tokenization.interface import Tokenizer, added_prefix

COPY_MEMORY_SHARE = 0.7
MOST_BATCH = 64
KV_CACHE_BYTES = 1_500_000_000  # the most for one batch, at 16 bits a value
MARKER = "WOQMARKER"
TOPIC_TOKENS = 16
TOPICS_IN_A_ROW = 3  # After this many comes a document with no topic, which may be in any of the model's languages.

Shape = tuple[int, int]  # the number of windows, and the tokens in each


def sample_text(
    source: SourceModel, settings: QuantizeSettings, shape: Shape, runtime: Runtime, cache: Cache, bits: int
) -> NDArray[np.int64]:
    """Returns windows of text from a copy of the model that is plainly rounded to `bits`. Each batch is cached."""
    fingerprint = source.fingerprint()
    files = small_file_digests(source.assets.files)
    key = ["self", fingerprint, files, shape, settings.seed, settings.skip, bits, runtime.isa, runtime.threads]

    def make() -> list[list[int]]:
        copy = _copy_settings(source, settings, bits)
        plan, purpose = plan_checkpoint(source, copy), "The copy that writes the text"
        require_memory(plan.file_bytes, purpose, "Close other programs.")
        require_disk(cache.folder, plan.file_bytes, purpose, "move the cache with WOQ_CACHE_DIR")
        with cache.scratch(["copy", fingerprint]) as folder:  # The system's temporary folder is often in memory.
            write_files(source, [PlannedFile(copy, plan, folder / "copy")], runtime)
            options = RuntimeOptions(isa=runtime.isa, threads=runtime.threads)
            engine = load_checkpoint_engine(Checkpoint(folder / "copy"), options)
            return _sample(engine, source.assets, shape, settings.seed, cache, key)

    return np.array(cache.value(key, make), np.int64)


def widest_copy(source: SourceModel, settings: QuantizeSettings) -> int:
    """Returns the width of the widest copy that fits in memory. Raises MachineError if none does."""
    room = COPY_MEMORY_SHARE * available_memory()
    for bits in COPY_WIDTHS:
        if (size := plan_checkpoint(source, _copy_settings(source, settings, bits)).file_bytes) <= room:
            return bits
    raise MachineError(
        f"To write its own calibration text, {source.label} needs {human_bytes(size)} of memory, and "
        f"{human_bytes(room)} can be spared. A file for --calibration, with --self-samples 0, needs only one block."
    )


def _copy_settings(source: SourceModel, settings: QuantizeSettings, bits: int) -> QuantizeSettings:
    group_size = "auto" if bits == 8 else 32
    return QuantizeSettings(bits=bits, group_size=group_size, skip=settings.skip)


def _openings(assets: Assets, length: int, count: int) -> list[list[int]]:
    """Returns a prompt for each window, which is the start of a document. For a chat model every other prompt opens a
    user's turn, so that the model writes both sides of a conversation."""
    config, tokenizer = assets.text_config, assets.tokenizer if assets.has_tokenizer else None
    marks = [getattr(owner, name, None) for owner in (tokenizer, config) for name in ("bos_token_id", "eos_token_id")]
    mark = next((mark for mark in marks if isinstance(mark, int) and 0 <= mark < config.vocab_size), 0)
    if tokenizer is None:
        return [[mark]] * count
    documents = _with_topics(added_prefix(tokenizer)[: length - 1] or [mark], tokenizer, length)
    turn = _user_turn(tokenizer, length) if tokenizer.chat_template else None
    return [turn if turn and place % 2 else next(documents) for place in range(count)]


def _with_topics(start: list[int], tokenizer: Tokenizer, length: int) -> Iterator[list[int]]:
    """Yields prompts, most of which end in the first words of a bundled text. That cuts the KL on code by a fifth."""
    texts = cycle(document for document in bundled_documents() if isinstance(document, str))
    most = min(TOPIC_TOKENS, (length - len(start)) // 8)
    while True:
        yield start
        for text in islice(texts, TOPICS_IN_A_ROW):
            yield start + tokenizer.encode(text, add_special_tokens=False)[:most]


def _user_turn(tokenizer: Tokenizer, length: int) -> list[int] | None:
    try:
        rendered = render_chat(tokenizer, [{"role": "user", "content": MARKER}], **FIXED_DATE)
        text, marker, _ = rendered.partition(MARKER)
    except Exception:
        text = marker = ""
    turn = tokenizer.encode(text, add_special_tokens=False)
    if marker and 0 < len(turn) <= length // 2:
        return turn
    notice("The chat template gives no opening that fits --seq-len, so the model writes plain text only.")
    return None


def _sample(engine: Engine, assets: Assets, shape: Shape, seed: int, cache: Cache, key: object) -> list[list[int]]:
    """Samples from the model's own distribution, whatever its generation config says. A window goes on past EOS, as
    the training text did."""
    samples, length = shape
    windows: list[list[int]] = [[] for _ in range(samples)]
    openings = _openings(assets, length, samples)
    # The batch size changes the text, so it depends on the model alone and never on the free memory.
    size = max(1, min(MOST_BATCH, KV_CACHE_BYTES // (2 * length * assets.kv_values)))
    drawn = Sampling(1.0).to_transformers()
    with progress("Writing calibration text", samples * length) as advance:

        def count(*_: object) -> bool:
            advance(1)
            return False

        for opened in sorted(set(map(len, openings))):
            places = [place for place, opening in enumerate(openings) if len(opening) == opened]
            for start in range(0, len(places), size):
                batch = places[start : start + size]
                batch_seed = int(np.random.SeedSequence([seed, batch[0]]).generate_state(1)[0])
                prompts = [openings[place] for place in batch]
                write = partial(engine.generate, prompts, Decoding(length - opened, count, drawn, batch_seed))
                for place, tokens in zip(batch, cache.value([key, batch[0]], write), strict=True):
                    windows[place] = openings[place] + tokens
    return windows
