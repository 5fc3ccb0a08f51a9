"""`--speculate` and `--draft`."""

from dataclasses import dataclass, replace
from pathlib import Path

from woqtool.base.errors import InputError
from woqtool.base.option import check_options, one_of, text
from woqtool.runtime.options import runtime_option

MODEL = replace(text("MODEL"), description="a path", holds=lambda value: isinstance(value, str | Path) and value != "")


@dataclass(frozen=True)
class SpeculationOptions:
    speculate: str = runtime_option("auto", one_of(("auto", "off")), "Guess tokens ahead. It changes no output.")
    draft: str | None = runtime_option(
        None, MODEL, "A small checkpoint or GGUF with the same vocabulary, to guess with.", annotation=str | Path | None
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.draft is not None and self.speculate == "off":
            raise InputError("--draft is for speculation. Leave out --speculate off.")
