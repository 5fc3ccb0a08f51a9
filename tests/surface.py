"""What programs can rely on, as lines of text.

At a release, run `python -m tests.surface`, and save its new lines as another `tests/fixtures/*surface.txt`.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import shlex
import tempfile
from pathlib import Path

import typer

import woqtool
from tests import tiny
from woqtool.cli.main import program, run

RECIPE = """
model: model
variants: [{name: good, bits: 8}, {name: bad, bits: 2}]
eval: {tasks: [fidelity], limit: 4, context: 32}
gates: [{metric: fidelity.kl, max: 0.05}]
"""
CALLS = [
    "quantize model --dry-run",
    "quantize model -o calibrated.safetensors --method gptq --samples 4 --seq-len 32",
    "quantize model --group-size 32",
    "inspect packed.safetensors --verify",
    "eval packed.safetensors --task fidelity --limit 2 --baseline model",
    "generate packed.safetensors --prompt A --max-new-tokens 2",
    "diagnose packed.safetensors",
    "export packed.safetensors --format gptq -o exported",
    "import exported -o imported.safetensors",
    "run recipe.yaml --check",
    "run recipe.yaml",
    "bench model packed.safetensors --prompt-tokens 8 --new-tokens 2 --repeats 1",
    "bench gemm --shape 256x256 --rows 1 --bits 4 --repeats 1 --no-peers",
    "doctor",
    "inspect missing.safetensors",
]
BY_MACHINE = ("doctor", "bench")  # deep in their reports, keys are the names of ISAs and computes


def flags(command, name="woq"):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    yield from (f"{name} argument {place}" for place, _ in enumerate(arguments))
    yield f"{name} requires {sum(parameter.required for parameter in command.params)}"
    for parameter in command.params:
        if parameter not in arguments:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"{name} {flag}" if parameter.is_flag else f"{name} {flag} VALUE"
                if parameter.multiple:
                    yield f"{name} {flag} VALUE..."
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from flags(subcommand, f"{name} {child}")


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        where = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"place {place}"
        default = "required" if parameter.default is parameter.empty else f"default {parameter.default}"
        yield f"{name}({parameter.name}): {where}, {default}"


def members(name, value):
    """Of an object that the API hands out, and of those that it holds."""
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for member in sorted({*fields, *dir(type(value))}):
        if member.startswith("_"):
            continue
        found = getattr(value, member)
        if inspect.ismethod(found):
            yield f"{name}.{member}()"
            yield from parameters(f"{name}.{member}", found)
            continue
        yield f"{name}.{member}"
        items = list(found.values()) if isinstance(found, dict) else found if isinstance(found, list) else [found]
        for item in items[:2]:
            if dataclasses.is_dataclass(item):
                yield from members(f"{name}.{member}", item)


def python_api():
    for name in woqtool.__all__:
        value = getattr(woqtool, name)
        yield f"woqtool.{name}"
        if inspect.isfunction(value) or name == "Generator":
            yield from parameters(name, value)
    generator = woqtool.Generator("packed.safetensors")
    results = {
        "QuantizeResult": woqtool.quantize("model", "api.safetensors", group_size=32),
        "Evaluation": woqtool.evaluate("api.safetensors", "fidelity", limit=2, baseline="model"),
        "ExportResult": woqtool.export("api.safetensors", format="gptq", output="api"),
        "RunReport": woqtool.run_recipe("recipe.yaml"),
        "Generation": generator.generate("A", max_new_tokens=2),
        "Generator": generator,
    }
    for name, result in results.items():
        assert isinstance(result, getattr(woqtool, name))
        yield from members(name, result)


def keys(path, value, depth):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item, depth)
    elif isinstance(value, dict) and depth:
        for key, item in value.items():
            if not key.startswith("model."):  # a layer's name
                yield f"{path}.{key}"
                yield from keys(f"{path}.{key}", item, depth - 1)


def json_keys():
    for call in CALLS:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            code = run([*shlex.split(call), "--json"])
        yield f"woq {call}: exit {code}"
        yield from keys(
            f"woq {call.split(' -')[0]}: json", json.loads(out.getvalue()), 1 if call.startswith(BY_MACHINE) else 9
        )


def describe():
    """It writes to the current folder."""
    tiny.save("llama", Path("model"))
    Path("recipe.yaml").write_text(RECIPE)
    return {*flags(typer.main.get_command(program())), *json_keys(), *python_api()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print(*sorted(describe()), sep="\n")
