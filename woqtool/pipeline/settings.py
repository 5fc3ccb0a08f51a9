"""The options of `woq quantize` that decide a checkpoint's bytes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from woqtool.errors import InputError, require_choice, require_count
from woqtool.methods.table import METHODS
from woqtool.methods.text import is_file_name
from woqtool.pipeline.destinations import DESTINATIONS
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.scheme import (
    BITS,
    GROUP_UNIT,
    SCHEMES,
    SYM_RANGES,
    Scheme,
    resolve_group_size,
)

SELF = "self"
SOLVER_DEVICES = ("cpu", "cuda", "xpu")
TUNE_BY = ("auto", "model", "block")
MAX_CALIBRATION_TOKENS = 2**24
# What only calibration reads. A plainly rounded checkpoint records none of them.
TEXT_OPTIONS = ("calibration", "samples", "seq_len", "seed", "target_bits", "solver_device", "tune_by")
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
    calibration: str = SELF
    samples: int = 128
    seq_len: int = 512
    seed: int = 0
    target_bits: float | None = None
    solver_device: str = "cpu"
    tune_by: str = "auto"
    destination: str | None = None  # --for

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "QuantizeSettings":
        """From the options that were given, by their names in a recipe. `for` has defaults of its own."""
        options = {name: value for name, value in given.items() if value is not None}
        if (destination := options.pop("for", None)) is not None:
            require_choice("--for", destination, DESTINATIONS)
            options = DESTINATIONS[destination].defaults | options
        return cls(skip=tuple(options.pop("skip", ())), destination=destination, **options)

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

        require_choice("--solver-device", self.solver_device, SOLVER_DEVICES)
        require_choice("--tune-by", self.tune_by, TUNE_BY)
        require_count("--samples", self.samples)
        require_count("--seq-len", self.seq_len, least=2, most=2**17)
        require_count("--seed", self.seed, least=0, most=2**63 - 1)
        if self.samples * self.seq_len > MAX_CALIBRATION_TOKENS:
            raise InputError(f"--samples times --seq-len is over the limit of {MAX_CALIBRATION_TOKENS:,}. Lower one.")
        if self.target_bits is not None:
            if type(self.target_bits) not in (int, float) or not 2 <= self.target_bits <= 16:
                raise InputError(f"--target-bits must be a number from 2 to 16, not {self.target_bits!r}.")
            if self.bits != QuantizeSettings.bits:
                raise InputError("--target-bits chooses each layer's width itself. Leave out --bits.")

    @property
    def needs_text(self) -> bool:
        return METHODS[self.method].module is not None or self.target_bits is not None

    @property
    def has_text_file(self) -> bool:
        return self.needs_text and self.calibration != SELF and is_file_name(self.calibration)

    def unused(self) -> list[str]:
        """The options that were set, and that this method doesn't read."""
        read = set(TEXT_OPTIONS) - (set() if METHODS[self.method].learns else {"tune_by"}) if self.needs_text else set()
        return [name for name in TEXT_OPTIONS if name not in read and getattr(self, name) != getattr(type(self), name)]

    def scheme_for(self, role: str, k: int) -> Scheme | None:
        """None where the weight stays as floats."""
        symmetric = self.scheme == "sym"
        if role == "linear":
            return Scheme(self.bits, resolve_group_size(self.group_size, k), symmetric, self.scale_dtype)
        if self.head_bits == "none":
            return None
        # GGUF holds symmetric int8 in groups of 32 exactly.
        return Scheme(int(self.head_bits), HEAD_GROUP_SIZE, symmetric or self.head_bits == 8, self.scale_dtype)

    def options(self) -> dict[str, Any]:
        options = asdict(self) | {"skip": list(self.skip)}
        options["for"] = options.pop("destination")
        return options

    def metadata(self) -> dict[str, Any]:
        """For the checkpoint, which holds no local path."""
        options = {name: value for name, value in self.options().items() if (name, value) != ("for", None)}
        if not self.needs_text:
            return {name: value for name, value in options.items() if name not in TEXT_OPTIONS}
        if not METHODS[self.method].learns:
            del options["tune_by"]
        if self.target_bits is not None:
            options |= {"bits": None, "target_bits": float(self.target_bits)}
        path = Path(self.calibration).expanduser()
        return options | ({"calibration": path.name} if self.calibration != SELF and path.exists() else {})
