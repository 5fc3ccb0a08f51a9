"""The grid that one weight is quantized to."""

from dataclasses import dataclass

BITS = (2, 3, 4, 8)
SCHEMES = ("asym", "sym")
SYM_RANGES = ("full", "restricted")
GROUP_UNIT = 32


@dataclass(frozen=True)
class Scheme:
    """All that is needed to read a weight back. Per-channel is `group_size == k`."""

    bits: int
    group_size: int
    symmetric: bool
    scale_dtype: str

    @property
    def name(self) -> str:
        return "sym" if self.symmetric else "asym"

    def groups(self, k: int) -> int:
        return -(-k // self.group_size)


def resolve_group_size(requested: int | str, k: int) -> int:
    """`auto` prefers a size that divides k, because other runtimes refuse a short last group."""
    if requested == "channel":
        return k
    if requested == "auto":
        return next((size for size in (128, 64, 32) if k % size == 0), 32)
    return int(requested)
