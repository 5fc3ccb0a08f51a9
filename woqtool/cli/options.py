"""Options that several commands share. Their values are checked where they are used, for Python callers too."""

from collections.abc import Iterable
from typing import Annotated

import typer

from woqtool.engine.runtime import COMPUTES, DEVICES, ENGINES, ISAS

RUNTIME = "Runtime"


def word(value: str | None) -> str | None:
    return None if value is None else value.strip().lower()


def choice(values: Iterable[object], description: str, panel: str | None = None) -> typer.models.OptionInfo:
    return typer.Option(metavar="|".join(map(str, values)), help=description, callback=word, rich_help_panel=panel)


def number_or_word(value: str) -> int | str:
    return int(value) if value.isdecimal() and len(value) < 20 else value


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")]
Source = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The float model. By default, the one that the checkpoint names."),
]
Adapter = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="A PEFT adapter, such as a LoRA, to merge into the float model.")
]
AllowCode = Annotated[bool, typer.Option("--allow-code", help="Let tasks run code of their own, or the model's.")]
Compute = Annotated[str, choice(COMPUTES, "The arithmetic. auto is int8 wherever that is safe.", RUNTIME)]
Isa = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"The highest instruction set to use: {', '.join(ISAS)}. Also WOQ_ISA.",
        callback=word,
        rich_help_panel=RUNTIME,
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", help="By default, one for each core. Also WOQ_THREADS.", rich_help_panel=RUNTIME),
]
Engine = Annotated[str, choice(ENGINES, "What runs the model. auto is native where it knows the model.", RUNTIME)]
Device = Annotated[str, choice(DEVICES, "Where the model runs.", RUNTIME)]
Context = Annotated[
    int | None,
    typer.Option(metavar="N", help="The most tokens that the model sees at once.", rich_help_panel=RUNTIME),
]
