"""The syntax of a recipe, as pydantic models that validate it and produce its JSON Schema."""

import json
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema, create_model

from woqtool.base.errors import nearest
from woqtool.base.option import Values, one_of, options_of
from woqtool.base.text import parse_bytes
from woqtool.evaluation.settings import EvalSettings
from woqtool.gate.yaml_file import YamlFile
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.runtime.options import RuntimeOptions

Model = TypeVar("Model", bound=BaseModel)


def _field(values: Values) -> Any:
    def check(value: Any) -> Any:
        value = values.read(value)
        if not values.holds(value) or "\0" in str(value):
            hint = f". The nearest is {nearest(str(value), map(str, values.words), 1)}" if values.words else ""
            raise ValueError(f"{str(value)[:60]!r} is not {values.description}{hint}")
        return [value] if isinstance(value, str) and values.typed_as == list[str] else value

    return Annotated[Any, BeforeValidator(check), WithJsonSchema(values.json_schema)]


def _fields(owner: Any) -> dict[str, Any]:
    return {key: _field(one.values) for key, one in options_of(owner).items()}


def _several(item: Any) -> Any:
    """Returns the type of a non-empty list, in which a single value may be written without brackets."""
    as_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value], item | list[item])
    return Annotated[list[item], Field(min_length=1), as_list]


def _size_or_number(value: Any) -> Any:
    size = parse_bytes(value) if isinstance(value, str) else None
    return value if size is None else size


Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Number = Annotated[float, Field(allow_inf_nan=False)]
Bound = Annotated[Number, BeforeValidator(_size_or_number, float | str)]

QUANTIZE_OPTIONS = _fields(QuantizeSettings)
# `context` is left out because all variants must share it.
RUNTIME_OPTIONS = {key: kind for key, kind in _fields(RuntimeOptions).items() if key != "context"}
AXES = QUANTIZE_OPTIONS | RUNTIME_OPTIONS


CONTEXT = options_of(RuntimeOptions)["context"].values
CONTEXTS = replace(
    CONTEXT,
    description=f"{CONTEXT.description}, or one for each task",
    holds=lambda value: all(map(CONTEXT.holds, value.values() if isinstance(value, dict) else [value])),
    json_schema={"anyOf": [CONTEXT.json_schema, {"type": "object", "additionalProperties": CONTEXT.json_schema}]},
)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    def given(self) -> dict[str, Any]:
        """Returns the keys that the YAML file sets, with their values."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}


def _section(name: str, optional: dict[str, Any], **required: Any) -> Any:
    """Returns a pydantic model. An optional key may be left out, but may not be null."""
    absent: Any = Field(default_factory=lambda: None)
    definitions = {key: (kind, absent) for key, kind in optional.items()}
    definitions |= {key: (kind, ...) for key, kind in required.items()}
    return create_model(name, __base__=Strict, **definitions)  # type: ignore[call-overload]


Selector = _section("Selector", {key: _several(kind) for key, kind in (AXES | {"name": Text}).items()})
QuantizeSyntax = _section(
    "Quantize",
    QUANTIZE_OPTIONS | {key: RUNTIME_OPTIONS[key] for key in ("isa", "threads")} | {"revision": Text, "adapter": Text},
)
MatrixSyntax = _section("Matrix", {key: _several(kind) for key, kind in AXES.items()})
VariantSyntax = _section(
    "Variant",
    AXES
    | {"name": Annotated[Text, Field(max_length=200)], "checkpoint": Text, "served_name": Text, "ship": Text}
    | {"serves": Text, "launch": Text | list[Text], "launch_timeout": Annotated[Number, Field(gt=0)]}
    | {"reference": bool},
)
ShipSyntax = _section(
    "Ship", {"name": QUANTIZE_OPTIONS["model_name"], "license": QUANTIZE_OPTIONS["license"]}, folder=Text
)
FolderOrShip = Annotated[
    ShipSyntax,  # type: ignore[valid-type]
    BeforeValidator(lambda value: {"folder": value} if isinstance(value, str) else value, str | ShipSyntax),
]
EvalSyntax = _section(
    "Eval",
    _fields(RuntimeOptions)
    | _fields(EvalSettings)
    | {"context": _field(CONTEXTS)}
    | {"data": Text | list[Text] | dict[str, Text], "baseline": Text, "source": Text, "include_path": Text},
    tasks=_several(Text),
)
GateSyntax = _section(
    "Gate",
    {
        "max": Bound,
        "min": Bound,
        "max_drop": Annotated[Number, Field(ge=0)],
        "max_ratio": Annotated[Number, Field(gt=0)],
        "no_worse_than": Selector,
        "margin": Annotated[Number, Field(ge=0)],
        "where": Selector,
    },
    metric=Text,
)
RecipeSyntax = _section(
    "Recipe",
    {
        "version": _field(one_of((1, 2))),  # Older recipes have this key. It has no effect.
        "undecided": _field(one_of(("fail", "warn"))),
        "accept": _several(Text),
        "model": Text,
        "quantize": QuantizeSyntax,
        "matrix": MatrixSyntax,
        "variants": list[VariantSyntax],  # type: ignore[valid-type]
        "gates": list[GateSyntax],  # type: ignore[valid-type]
        "allow_skip": bool,
        "ship": FolderOrShip,
    },
    eval=EvalSyntax,
)
SECTIONS = {
    "quantize": QuantizeSyntax,
    "matrix": MatrixSyntax,
    "variants": VariantSyntax,
    "eval": EvalSyntax,
    "gates": GateSyntax,
    "ship": ShipSyntax,
    "where": Selector,
    "no_worse_than": Selector,
}


def validate(document: YamlFile, model: type[Model]) -> Model:
    """Returns the document as a `model`. An unknown key is reported first, since it often explains a missing key."""
    try:
        return model.model_validate(document.value)
    except ValidationError as errors:
        fault = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = fault["loc"][: 2 if fault["loc"][:2] == ("eval", "data") else 3 if "launch" in fault["loc"] else None]
        match fault["type"]:
            case "extra_forbidden":
                owner = next((SECTIONS[str(part)] for part in reversed(key[:-1]) if part in SECTIONS), model)
                message = f"unknown key. The nearest is {nearest(str(key[-1]).lower(), owner.model_fields, 1)}."
            case "missing":
                message = "this key is required. Add it."
            case "model_type":
                message = "this must be a mapping of keys to values."
            case "value_error":
                message = f"{fault['ctx']['error']}."
            case _:
                message = f"{fault['msg'][0].lower()}{fault['msg'][1:]}; it is {str(fault['input'])[:60]!r}."
        raise document.error(key, message) from None


def json_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | RecipeSyntax.model_json_schema()) + "\n"
