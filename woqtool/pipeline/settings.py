"""The options of `woq quantize` that decide a file's bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError
from woqtool.base.option import (
    SIZE,
    Values,
    as_tuple,
    check_options,
    flag_of,
    matching,
    one_of,
    option,
    options_of,
    real,
    require,
    text,
    texts,
    whole,
)
from woqtool.base.text import human_bytes
from woqtool.calibration.text import is_file_name
from woqtool.methods.table import METHODS
from woqtool.pipeline.presets import PRESETS
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.scheme import BITS, GROUP_UNIT, SCHEMES, SYM_RANGES, Scheme, resolve_group_size
from woqtool.storage.gguf.mixes import MIXES, PURE_TYPES
from woqtool.storage.inventory import CHECKPOINT, GGUF, FileFormat

SELF = "self"
MAX_CALIBRATION_TOKENS = 2**24
CALIBRATION = "Calibration"  # the help panel of calibration's options, which a plainly rounded file doesn't record
HEAD_GROUP_SIZE = 32
MAX_GROUP_SIZE = 2**20


def _read_gguf_type(value: Any) -> Any:
    return value.strip().upper().replace("AUTO", "auto") if isinstance(value, str) else value


GROUP_SIZES = Values(
    f"auto, channel, or a multiple of {GROUP_UNIT} up to {MAX_GROUP_SIZE:,}",
    lambda size: size in ("auto", "channel") or (whole(most=MAX_GROUP_SIZE).holds(size) and size % GROUP_UNIT == 0),
    "auto|N|channel",
    {"anyOf": [{"enum": ["auto", "channel"]}, {"type": "integer", "minimum": GROUP_UNIT, "multipleOf": GROUP_UNIT}]},
    words=("auto", "channel"),
)
GGUF_TYPES = ("auto", *PURE_TYPES, *MIXES)
GGUF_TYPE = replace(one_of(GGUF_TYPES), metavar="auto|TYPE|MIX", parse=_read_gguf_type)
FLOAT_FILES = ("F16", "BF16")
NAME = matching(
    r"[A-Za-z0-9][A-Za-z0-9 ._-]{0,99}", "up to 100 letters, digits, spaces, dots, dashes and underscores", "NAME"
)
LICENCE = matching(r"[A-Za-z0-9][A-Za-z0-9.+_-]{0,63}", "a licence's identifier, such as apache-2.0", "ID")
HUB_ID = matching(r"[A-Za-z0-9._-]{1,96}/[A-Za-z0-9._-]{1,96}", "a model's id on the Hub", "OWNER/MODEL")
LABELS = ("model_name", "license", "base_model")  # These describe a GGUF, and change none of its weights.
GRID_OPTIONS = ("bits", "scheme", "group_size", "scale_dtype", "sym_range")  # These apply to woq's own format.
grid_option = partial(option, has_presets=True)
text_option = partial(option, panel=CALIBRATION)


@dataclass(frozen=True)
class QuantizeSettings:
    bits: int = option(4, one_of(BITS), "Bits for each weight of the block linears.")
    scheme: str = grid_option("asym", one_of(SCHEMES), "With a zero point for each group, or without.")
    group_size: int | str = grid_option("auto", GROUP_SIZES, "Inputs that share a scale: a multiple of 32.")
    scale_dtype: str = grid_option("bf16", one_of(FLOAT_TYPES), "The scales' type.")
    sym_range: str = grid_option("full", one_of(SYM_RANGES), "Whether sym uses its most negative code.")
    head_bits: int | str = grid_option(
        8,
        one_of((*BITS, "none", "auto")),
        "Bits for the output head and the embedding. A size chooses them: auto. F16 has none.",
    )
    skip: tuple[str, ...] = option((), texts("GLOB"), "Leave these layers as floats.", annotation=str | Sequence[str])
    method: str = option("rtn", one_of(METHODS), "; ".join(f"{n} {m.summary}" for n, m in METHODS.items()) + ".")
    calibration: str = text_option(
        SELF, text("self|FILE|HUB_DATASET"), "The text. With self, the model writes it.", annotation=str | Path
    )
    samples: int = text_option(128, whole(), "Windows of text.")
    seq_len: int = text_option(512, whole(2, 2**17), "Tokens in each window.")
    seed: int = text_option(0, whole(0, 2**63 - 1), "For the model's own text, and the order of tuning.")
    target_bits: float | None = text_option(
        None, real(2, 16), "Choose each layer's width, for at most X bits a weight."
    )
    solver_device: str = text_option("cpu", one_of(("cpu", "cuda", "xpu")), "Where calibration runs.")
    tune_by: str = text_option("auto", one_of(("auto", "model", "block")), "What a step of tuned spans.")
    for_: str | None = option(None, one_of(PRESETS), "Take defaults that are exact and fast there; refuse a conflict.")
    gguf_type: str | None = option(
        None,
        GGUF_TYPE,
        "Write a GGUF: of one type (Q4_K), the size of a mix (Q4_K_M), or auto for --target-size. "
        "A list fills a folder.",
        annotation=str | Sequence[str] | None,
    )
    target_size: int | None = option(None, SIZE, "The most that the whole file may take, such as 4.5GB.")
    self_samples: int | None = text_option(
        None,
        whole(0),
        "Windows that the model writes, beside your text. Without it, tuned adds half as many as you give, and gptq "
        "adds a little text of woq's own.",
    )
    model_name: str | None = option(None, NAME, "A GGUF's general.name, and the start of the names in a folder.")
    license: str | None = option(None, LICENCE, "A GGUF's general.license, in place of the source's.")
    base_model: str | None = option(None, HUB_ID, "A GGUF's general.base_model, in place of the source.")

    @classmethod
    def ladder_of(cls, given: Mapping[str, Any]) -> list["QuantizeSettings"]:
        """Makes the settings of each file, where `gguf_type` may be a list."""
        kinds = listed_types(given) or [given.get("gguf_type")]
        if kinds[1:] and "auto" in map(GGUF_TYPE.read, kinds):
            raise InputError(
                "A list for --gguf-type names its files by their types, so auto can't be in it. Name a mix."
            )
        return list(dict.fromkeys(cls.of({**given, "gguf_type": kind}) for kind in kinds))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "QuantizeSettings":
        """Makes settings from the options that were given, by key or by field name. `for` brings its own defaults."""
        chosen = {name.replace("for_", "for"): value for name, value in given.items() if value is not None}
        if (preset := chosen.pop("for", None)) is not None:
            require("--for", preset, one_of(PRESETS))
            chosen = PRESETS[preset].defaults | chosen
        if isinstance(source := chosen.get("calibration"), Path):
            chosen["calibration"] = str(source.expanduser().absolute())
        elif isinstance(source, str) and source.strip().lower() == SELF:
            chosen["calibration"] = SELF
        chosen |= {
            key: values.read(chosen.get(key)) for key, values in (("gguf_type", GGUF_TYPE), ("target_size", SIZE))
        }
        if chosen.get("head_bits", "auto") == "auto":
            is_sized = chosen["target_size"] is not None or chosen["gguf_type"] in MIXES
            chosen["head_bits"] = (
                "auto" if is_sized else "none" if chosen["gguf_type"] in FLOAT_FILES else cls.head_bits
            )
        return cls(skip=as_tuple(chosen.pop("skip", ())), for_=preset, **chosen)

    def __post_init__(self) -> None:
        check_options(self)
        if (self.samples + (self.self_samples or 0)) * self.seq_len > MAX_CALIBRATION_TOKENS:
            windows = "--samples and --self-samples" if self.self_samples else "--samples"
            raise InputError(f"{windows} times --seq-len is over the limit of {MAX_CALIBRATION_TOKENS:,}. Lower one.")
        if self.self_samples and self.reads_calibration and self.calibration == SELF:
            raise InputError("--self-samples adds to the text of --calibration. Name that text, or use --samples.")
        if self.target_bits is not None and self.bits != QuantizeSettings.bits:
            raise InputError("--target-bits chooses each layer's width itself. Leave out --bits.")
        if self.target_size is not None and self.gguf_type not in (None, "auto"):
            raise InputError(
                f"{self.gguf_type} has a size of its own. Use --gguf-type auto, or leave out --target-size."
            )
        if not self.gguf_type and (label := next(filter(self._is_set, LABELS), None)):
            raise InputError(f"{flag_of(label)} describes a GGUF. Add --gguf-type, or leave it out.")
        if self.gguf_type == "auto" and self.target_size is None:
            raise InputError(
                "--gguf-type auto fills a size. Add --target-size, or name a type or a mix, such as Q4_K_M."
            )
        if clash := next((key for key in displaced_by(self.gguf_type, self.target_size) if self._is_set(key)), None):
            chooser = "--gguf-type" if self.gguf_type else "--target-size"
            way_out = (
                "Use --gguf-type auto in its place" if self.for_ == "gguf" and not self.gguf_type else "Leave it out"
            )
            raise InputError(f"{flag_of(clash)} doesn't go with {chooser}. {way_out}.")

    @property
    def format(self) -> FileFormat:
        return GGUF if self.gguf_type else CHECKPOINT

    @property
    def is_sized(self) -> bool:
        """Whether each layer's grid is chosen to fill a size of the whole file."""
        return self.target_size is not None or self.gguf_type in MIXES

    @property
    def size_label(self) -> str:
        """What ends a GGUF's name among those of other sizes: its type or mix, or else its size."""
        return human_bytes(self.target_size).replace(" ", "") if self.target_size else str(self.gguf_type)

    @property
    def chooses_grids(self) -> bool:
        return self.is_sized or self.target_bits is not None

    @property
    def solves_ends(self) -> bool:
        """Whether the method solves the head and the embedding too."""
        return self.is_sized or self.gguf_type is not None

    @property
    def needs_text(self) -> bool:
        return METHODS[self.method].module is not None or self.chooses_grids

    @property
    def reads_calibration(self) -> bool:
        """Whether the run reads the text that `calibration` names."""
        return self.needs_text and not METHODS[self.method].is_quick

    @property
    def has_text_file(self) -> bool:
        return self.reads_calibration and self.calibration != SELF and is_file_name(self.calibration)

    def shares_run_with(self, other: "QuantizeSettings") -> bool:
        """Whether both are GGUFs that differ only in size, so that one calibration can make them."""
        sizes = ("gguf_type", "target_size", "head_bits")
        is_alike = all(value == other.options()[key] for key, value in self.options().items() if key not in sizes)
        return is_alike and all(settings.gguf_type and settings.needs_text for settings in (self, other))

    def unread(self) -> list[str]:
        if METHODS[self.method].is_quick:
            draws = self.solves_ends or self.target_bits is not None
            return ["calibration", "samples", "self_samples", "seq_len", "tune_by", *([] if draws else ["seed"])]
        if self.needs_text:
            return [] if METHODS[self.method].learns else ["tune_by"]
        return [key for key, one in options_of(self).items() if one.panel == CALIBRATION]

    def unused(self) -> list[str]:
        """Returns the options that were set, and that this method doesn't read."""
        return [name for name in self.unread() if self._is_set(name)]

    def method_for(self, role: str) -> str:
        return self.method if role == "linear" or self.solves_ends else "rtn"

    def scheme_for(self, role: str, k: int) -> Scheme:
        symmetric = self.scheme == "sym"
        if role == "linear":
            group_size = resolve_group_size(self.group_size, k)
            return Scheme(self.bits, group_size, symmetric, self.scale_dtype, self.sym_range)
        bits = 8 if self.head_bits == "auto" else int(self.head_bits)
        # GGUF holds symmetric int8 in groups of 32 exactly.
        return Scheme(bits, HEAD_GROUP_SIZE, symmetric or bits == 8, self.scale_dtype, self.sym_range)

    def options(self) -> dict[str, Any]:
        """Returns every option's value under its key in a recipe."""
        return {key: getattr(self, one.field) for key, one in options_of(self).items()} | {"skip": list(self.skip)}

    def metadata(self) -> dict[str, Any]:
        """Returns the settings that the file records. They include no local path."""
        unset = [key for key in ("for", "gguf_type", "target_size", "self_samples", *LABELS) if not self._is_set(key)]
        left_out = [*self.unread(), *unset, *(GRID_OPTIONS if self.gguf_type else ())]
        recorded = {key: value for key, value in self.options().items() if key not in left_out}
        if self.target_bits is not None:
            recorded |= {"bits": None, "target_bits": float(self.target_bits)}
        if self.target_size is not None and not self.gguf_type:
            recorded["bits"] = None
        return recorded | ({"calibration": Path(self.calibration).name} if self.has_text_file else {})

    def _is_set(self, key: str) -> bool:
        option = options_of(self)[key]
        return getattr(self, option.field) != option.default


def displaced_by(gguf_type: str | None, target_size: int | None) -> tuple[str, ...]:
    """Returns the options that conflict with a GGUF type or a size, which decide the same things."""
    if gguf_type is None and target_size is None:
        return ()
    return ("for", "target_bits", *(GRID_OPTIONS if gguf_type else ["bits"]))


def listed_types(given: Mapping[str, Any]) -> Sequence[Any]:
    """Returns the items of `gguf_type` if it is a list or a text with commas, and otherwise nothing."""
    if isinstance(asked := given.get("gguf_type"), str) and "," in asked:
        return asked.split(",")
    return asked if isinstance(asked, list | tuple) else ()
