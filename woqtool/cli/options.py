"""Options that several commands share. Values are validated where they are used, which covers Python callers too."""

from functools import partial
from typing import Annotated, Any

import typer

from woqtool.base.option import Option, Values, select, with_keywords
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.runtime.options import RuntimeOptions

RUNTIME = select(RuntimeOptions)
SPECULATION = select(SpeculationOptions)
KERNELS = select(RuntimeOptions, "isa", "threads")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")]
CheckpointPath = Annotated[str, typer.Argument(metavar="[CKPT]", help="A checkpoint.")]
ModelPath = Annotated[
    str, typer.Argument(metavar="[CKPT]", help="A checkpoint, or a GGUF: its path, or OWNER/REPO:TYPE.")
]
QuantizedPath = Annotated[
    str, typer.Argument(metavar="[CKPT]", help="A checkpoint, a GGUF, or a quantized model's folder or Hub id.")
]
Output = Annotated[str, typer.Option("-o", "--output", metavar="PATH", help="Where to write.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
Revision = Annotated[str | None, typer.Option(metavar="REF", help="A branch, tag or commit on the Hub.")]
Source = Annotated[
    str | None, typer.Option(metavar="MODEL", help="The float model. By default, the one that the checkpoint names.")
]
Adapter = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="A PEFT adapter, such as a LoRA, to merge into the float model.")
]
ServedName = Annotated[str | None, typer.Option(metavar="NAME", help="The model's name on a server that has several.")]
AllowCode = Annotated[
    bool,
    typer.Option("--allow-code", help="Let tasks run code of their own or the model's, and recipes launch servers."),
]


def flag(values: Values, description: str, *names: str, panel: str | None = None) -> typer.models.OptionInfo:
    read = None if values.typed_as is not str else lambda value: values.read(value)
    return typer.Option(*names, metavar=values.metavar or None, help=description, callback=read, rich_help_panel=panel)


def _as_flag(one: Option) -> tuple[Any, Any]:
    repeats = one.values.typed_as == list[str]
    description = one.help + (f" By default, {one.default}." if one.has_presets else "")
    info = flag(one.values, description + (" Repeatable." if repeats else ""), one.flag, panel=one.panel)
    return Annotated[one.values.typed_as | None, info], None if repeats or one.has_presets else one.default


with_flags = partial(with_keywords, declare=_as_flag)  # gives a command that takes `**options` a flag for each option
