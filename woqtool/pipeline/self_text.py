"""`--calibration self`: text that the model writes itself, so that it fits the model's languages and chat format."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from woqtool.cache import Cache, small_file_digests
from woqtool.checkpoint.reader import Checkpoint
from woqtool.checkpoint.writer import Manifest
from woqtool.engine.chat import FIXED_DATE, render_chat
from woqtool.engine.interface import Decoding, Engine, added_prefix
from woqtool.engine.sampling import Sampling
from woqtool.errors import MachineError
from woqtool.files import require_disk
from woqtool.models.assets import Assets
from woqtool.models.engines import load_checkpoint_engine
from woqtool.models.source import SourceModel
from woqtool.pipeline.plan import plan_checkpoint
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.pipeline.write import write_file
from woqtool.progress import notice, progress
from woqtool.runtime.hardware import available_memory
from woqtool.runtime.options import Runtime, RuntimeOptions
from woqtool.text import human_bytes

COPY_WIDTHS = (8, 4, 3)  # a plainly rounded int2 copy writes no language at all
COPY_MEMORY_SHARE = 0.7
MOST_BATCH = 64
KV_CACHE_BYTES = 1_500_000_000  # in 16 bits
MARKER = "WOQMARKER"


def sample_text(
    source: SourceModel, fingerprint: str, settings: QuantizeSettings, length: int, runtime: Runtime, cache: Cache
) -> NDArray[np.int64]:
    """Each batch is cached as it is finished."""
    files = small_file_digests(source.assets.files)
    key = ["self", fingerprint, files, settings.samples, length, settings.seed, settings.skip, runtime.isa]

    def make() -> tuple[int, list[list[int]]]:
        plan = _largest_copy(source, settings)
        bits, way_out = plan.settings["bits"], "move the cache with WOQ_CACHE_DIR"
        require_disk(cache.folder, plan.file_bytes, "The copy that writes the text", way_out)
        with cache.scratch(["copy", fingerprint]) as folder:  # the system's temporary folder is often memory
            write_file(source, plan, folder / "copy", runtime)
            options = RuntimeOptions(isa=runtime.isa, threads=runtime.threads)
            engine = load_checkpoint_engine(Checkpoint(folder / "copy"), options)
            return bits, _sample(engine, source.assets, settings, length, lambda at, f: cache.value([key, bits, at], f))

    bits, windows = cache.value(key, make)
    if bits != COPY_WIDTHS[0]:
        notice(f"An 8-bit copy of the model didn't fit in memory, so a {bits}-bit one wrote the text.")
    return np.array(windows, np.int64)


def _largest_copy(source: SourceModel, settings: QuantizeSettings) -> Manifest:
    room = COPY_MEMORY_SHARE * available_memory()
    for bits in COPY_WIDTHS:
        group_size = "auto" if bits == 8 else 32
        plan = plan_checkpoint(source, QuantizeSettings(bits=bits, group_size=group_size, skip=settings.skip))
        if plan.file_bytes <= room:
            return plan
    raise MachineError(
        f"To write its own calibration text, {source.label} needs {human_bytes(plan.file_bytes)} of memory, and "
        f"{human_bytes(room)} can be spared. Give a file with --calibration, which needs only one block in memory."
    )


def _openings(assets: Assets, length: int) -> list[list[int]]:
    """A document's start. For a chat model also a user's turn, so that it writes both sides of a conversation."""
    config, tokenizer = assets.text_config, assets.tokenizer if assets.has_tokenizer else None
    marks = [getattr(owner, name, None) for owner in (tokenizer, config) for name in ("bos_token_id", "eos_token_id")]
    start = next((mark for mark in marks if isinstance(mark, int) and 0 <= mark < config.vocab_size), 0)
    openings = [(added_prefix(tokenizer)[: length - 1] if tokenizer else []) or [start]]
    if tokenizer and tokenizer.chat_template:
        try:
            turn = render_chat(tokenizer, [{"role": "user", "content": MARKER}], **FIXED_DATE)
            text, marker, _ = turn.partition(MARKER)
        except Exception:
            text = marker = ""
        turn = tokenizer.encode(text, add_special_tokens=False)
        if marker and 0 < len(turn) <= length // 2:
            openings.append(turn)
        else:
            notice("The chat template gives no opening that fits --seq-len, so the model writes plain text only.")
    return openings


def _batch_size(assets: Assets, length: int) -> int:
    """From the model alone, since the text depends on it and must not depend on the free memory."""
    return max(1, min(MOST_BATCH, KV_CACHE_BYTES // (2 * length * assets.kv_values)))


def _sample(
    engine: Engine,
    assets: Assets,
    settings: QuantizeSettings,
    length: int,
    cached: Callable[[int, Callable[[], list[list[int]]]], list[list[int]]],
) -> list[list[int]]:
    """From the model's own distribution, whatever its generation config says. It goes on past EOS, as its training
    text did."""
    windows: list[list[int]] = [[] for _ in range(settings.samples)]
    openings, size, drawn = _openings(assets, length), _batch_size(assets, length), Sampling(1.0).to_transformers()
    with progress("Writing calibration text", settings.samples * length) as advance:

        def count(*_: object) -> bool:
            advance(1)
            return False

        for kind, opening in enumerate(openings):
            places = range(kind, settings.samples, len(openings))
            for start in range(0, len(places), size):
                batch = places[start : start + size]
                seed = int(np.random.SeedSequence([settings.seed, batch[0]]).generate_state(1)[0])
                write = partial(
                    engine.generate, [opening] * len(batch), Decoding(length - len(opening), count, drawn, seed)
                )
                for place, tokens in zip(batch, cached(batch[0], write), strict=True):
                    windows[place] = opening + tokens
    return windows
