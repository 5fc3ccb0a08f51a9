"""Options that several commands share. Values are validated where they are used, which covers Python callers too."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from woqtool.base.option import Function, Option, Values, extend_signature, select
from woqtool.runtime.options import RuntimeOptions

RUNTIME = select(RuntimeOptions)
KERNELS = select(RuntimeOptions, "isa", "threads")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show an error's traceback.")]
CheckpointPath = Annotated[str, typer.Argument(metavar="[CKPT]", help="A checkpoint.")]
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
AllowCode = Annotated[bool, typer.Option("--allow-code", help="Let tasks run code of their own, or the model's.")]


def flag(values: Values, description: str, *names: str, panel: str | None = None) -> typer.models.OptionInfo:
    read = None if values.typed_as is not str else lambda value: values.read(value)
    return typer.Option(*names, metavar=values.metavar or None, help=description, callback=read, rich_help_panel=panel)


def with_flags(*groups: Sequence[Option]) -> Callable[[Function], Function]:
    """Decorates a command that takes `**options`, so that it has a flag for each of these options."""

    def parameter(one: Option) -> inspect.Parameter:
        repeats = one.values.typed_as == list[str]
        description = one.help + (f" By default, {one.default}." if one.has_presets else "")
        info = flag(one.values, description + (" Repeatable." if repeats else ""), one.flag, panel=one.panel)
        default, annotation = None if repeats else one.if_not_given, Annotated[one.values.typed_as | None, info]
        return inspect.Parameter(one.field, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    return lambda command: extend_signature(command, [parameter(one) for group in groups for one in group])
