import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from woqtool import _native
from woqtool.base.errors import InputError
from woqtool.base.files import write_text
from woqtool.base.owned import OwnedFiles
from woqtool.base.progress import notice
from woqtool.cli import options
from woqtool.cli.output import print_json, say

RECIPES = Path(_native.__file__).parent / "recipes"  # the build installs them beside the compiled module
SCHEMA = "recipe.schema.json"


def init(
    name: Annotated[
        str,
        typer.Argument(
            metavar="[NAME]",
            help="smoke, ship-gguf, ship-ladder, gate-deployment, compare-ggufs, widths, asym-gap-gpt2, asym-gap-opt, "
            "cross-isa or cross-device.",
        ),
    ] = "smoke",
    force: options.Force = False,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a bundled recipe here, with the JSON Schema that editors check it against."""
    bundled = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    recipe = bundled.get(name.lower().removesuffix(".yaml"))
    if recipe is None:
        raise InputError(f"There is no bundled recipe {name!r}. Choose among {', '.join(bundled)}.")
    target = Path(recipe.name)
    if os.path.lexists(target) and not force:
        raise InputError(f"{target} exists. Pass --force to replace it.")
    write_text(target, recipe.read_text(encoding="utf-8"))
    _write_schema()
    if json:
        print_json({"path": str(target), "schema": SCHEMA})
    else:
        flag = " --allow-code" if " launch: " in target.read_text(encoding="utf-8") else ""
        say(f"Wrote {target}. Next: woq run {shlex.quote(str(target))}{flag}")


def _write_schema() -> None:
    """Writes the recipes' JSON Schema. A schema that the user wrote or changed is kept, even with --force."""
    from woqtool.gate.schema import json_schema

    output, schema = OwnedFiles(Path(), SCHEMA, "work in another folder"), json_schema().encode()
    if not (conflict := output.conflict([SCHEMA])):
        with output.writing() as folder:
            (folder / SCHEMA).write_bytes(schema)
    elif not Path(SCHEMA).is_file() or Path(SCHEMA).read_bytes() != schema:
        notice(f"{conflict}, so it is kept. Move it away to get this version's schema.")
