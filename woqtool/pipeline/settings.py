"""The options of `woq quantize` that decide a checkpoint's bytes."""

from dataclasses import asdict, dataclass
from typing import Any

from woqtool.errors import InputError, require_choice
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.scheme import (
    BITS,
    GROUP_UNIT,
    SCHEMES,
    SYM_RANGES,
    Scheme,
    resolve_group_size,
)

METHODS = ("rtn",)
HEAD_GROUP_SIZE = 32
MAX_GROUP_SIZE = 2**20


@dataclass(frozen=True)
class QuantizeSettings:
    bits: int = 4
    scheme: str = "asym"
    group_size: int | str = "auto"
    scale_dtype: str = "bf16"
    sym_range: str = "full"
    head_bits: int | str = 8
    skip: tuple[str, ...] = ()
    method: str = "rtn"

    def __post_init__(self) -> None:
        require_choice("--bits", self.bits, BITS)
        require_choice("--scheme", self.scheme, SCHEMES)
        require_choice("--scale-dtype", self.scale_dtype, FLOAT_TYPES)
        require_choice("--sym-range", self.sym_range, SYM_RANGES)
        require_choice("--head-bits", self.head_bits, (*BITS, "none"))
        require_choice("--method", self.method, METHODS)
        size = self.group_size
        if size not in ("auto", "channel") and not (
            type(size) is int and 0 < size <= MAX_GROUP_SIZE and size % GROUP_UNIT == 0
        ):
            raise InputError(
                f"--group-size must be auto, channel, or a multiple of {GROUP_UNIT} up to {MAX_GROUP_SIZE:,}, "
                f"not {size!r}."
            )

    def scheme_for(self, role: str, k: int) -> Scheme | None:
        """None where the weight stays as floats."""
        symmetric = self.scheme == "sym"
        if role == "linear":
            return Scheme(self.bits, resolve_group_size(self.group_size, k), symmetric, self.scale_dtype)
        if self.head_bits == "none":
            return None
        # GGUF holds symmetric int8 in groups of 32 exactly.
        return Scheme(int(self.head_bits), HEAD_GROUP_SIZE, symmetric or self.head_bits == 8, self.scale_dtype)

    def metadata(self) -> dict[str, Any]:
        return asdict(self) | {"skip": list(self.skip)}
