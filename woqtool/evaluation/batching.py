"""Splits passages into shards, sequences into batches, and logits into chunks."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
Shard = tuple[int, int]  # (i, n) stands for part i of n
WHOLE = (0, 1)

BATCH_TOKENS = 1024  # A larger batch is no faster on a CPU, since its activations don't fit the cache.
LOGITS_PER_CHUNK = 1 << 23


def part_of(items: list[T], shard: Shard) -> list[T]:
    index, count = shard
    return items[len(items) * index // count : len(items) * (index + 1) // count]


def by_length(lengths: Sequence[int], batch_size: int | None, budget: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """Yields indices in batches of similar length. The longest come first, so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = batch_size or max(1, budget // lengths[order[start]])
        yield order[start : start + size]
        start += size


def logit_chunks(rows: int, vocabulary: int) -> Iterator[slice]:
    step = max(32, LOGITS_PER_CHUNK // vocabulary)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
