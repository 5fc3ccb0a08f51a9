"""The syntax of a recipe. `python -m woqtool.gate.schema` prints it as JSON Schema."""

import json
from collections.abc import Collection
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema, create_model

from woqtool.engine.runtime import COMPUTES, ENGINES, ISAS, RuntimeOptions
from woqtool.engine.sycl import DEVICE_NAME
from woqtool.errors import nearest
from woqtool.gate.document import Document
from woqtool.methods.table import METHODS
from woqtool.pipeline.destinations import DESTINATIONS
from woqtool.pipeline.settings import SOLVER_DEVICES, TUNE_BY, QuantizeSettings
from woqtool.quant.floats import FLOAT_TYPES
from woqtool.quant.scheme import BITS, SCHEMES, SYM_RANGES

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _one_of(values: Collection[object]) -> Any:
    def check(value: Any) -> Any:
        value = _word(value)
        if not any(value == choice and type(value) is type(choice) for choice in values):
            names = list(map(str, values))
            raise ValueError(
                f"{value!r} is not one of {', '.join(names)}. The nearest is {nearest(str(value), names, 1)}"
            )
        return value

    return Annotated[Any, BeforeValidator(check), WithJsonSchema({"enum": list(values)})]


def _group_size(value: Any) -> Any:
    try:
        return QuantizeSettings(group_size=_word(value)).group_size
    except Exception as error:
        raise ValueError(str(error).removeprefix("--group-size ").rstrip(".")) from error


def _device(value: Any) -> Any:
    try:
        return RuntimeOptions(device=_word(value)).device
    except Exception as error:
        raise ValueError(str(error).removeprefix("--device ").rstrip(".")) from error


def _several(item: Any) -> Any:
    """A list, of which a lone value is the short form."""
    as_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value], item | list[item])
    return Annotated[list[item], Field(min_length=1), as_list]


Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Number = Annotated[float, Field(allow_inf_nan=False)]
GROUP_SIZES = {"anyOf": [{"enum": ["auto", "channel"]}, {"type": "integer", "minimum": 32, "multipleOf": 32}]}
DEVICE_NAMES = {"type": "string", "pattern": f"^({DEVICE_NAME.pattern})$", "examples": ["cpu", "sycl"]}

QUANTIZE_OPTIONS: dict[str, Any] = {
    "bits": _one_of(BITS),
    "scheme": _one_of(SCHEMES),
    "group_size": Annotated[Any, BeforeValidator(_group_size), WithJsonSchema(GROUP_SIZES)],
    "scale_dtype": _one_of(FLOAT_TYPES),
    "sym_range": _one_of(SYM_RANGES),
    "head_bits": _one_of((*BITS, "none")),
    "skip": Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v, Text | list[Text])],
    "method": _one_of(METHODS),
    "calibration": Text,
    "samples": Count,
    "seq_len": Annotated[Count, Field(ge=2)],
    "seed": Annotated[int, Field(ge=0, lt=2**63)],
    "target_bits": Annotated[Number, Field(ge=2, le=16)],
    "solver_device": _one_of(SOLVER_DEVICES),
    "tune_by": _one_of(TUNE_BY),
    "for": _one_of(DESTINATIONS),
}
RUNTIME_OPTIONS: dict[str, Any] = {
    "compute": _one_of(COMPUTES),
    "isa": _one_of(ISAS),
    "threads": Annotated[int, Field(ge=1, le=1024)],
    "engine": _one_of(ENGINES),
    "device": Annotated[Any, BeforeValidator(_device), WithJsonSchema(DEVICE_NAMES)],
}
AXES = QUANTIZE_OPTIONS | RUNTIME_OPTIONS


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}


def _optional(name: str, fields: dict[str, Any], **required: Any) -> Any:
    """Keys may be left out, but not left empty."""
    absent = Field(default_factory=lambda: None)
    definitions = {key: (kind, absent) for key, kind in fields.items()} | {
        key: (kind, ...) for key, kind in required.items()
    }
    return create_model(name, __base__=Strict, **definitions)  # type: ignore[call-overload]


Selector = _optional("Selector", {key: _several(kind) for key, kind in (AXES | {"name": Text}).items()})
Quantize = _optional(
    "Quantize",
    QUANTIZE_OPTIONS | {key: RUNTIME_OPTIONS[key] for key in ("isa", "threads")} | {"revision": Text, "adapter": Text},
)
Matrix = _optional("Matrix", {key: _several(kind) for key, kind in AXES.items()})
Variant = _optional("Variant", AXES | {"name": Annotated[Text, Field(max_length=200)], "checkpoint": Text})
Eval = _optional(
    "Eval",
    RUNTIME_OPTIONS
    | {
        "data": Text | list[Text] | dict[str, Text],
        "limit": Count,
        "batch_size": Count,
        "baseline": Text,
        "source": Text,
        "chat": bool,
        "num_fewshot": Annotated[int, Field(ge=0, le=1000)],
        "include_path": Text,
        "context": Annotated[Count, Field(ge=2)],
    },
    tasks=_several(Text),
)
Gate = _optional(
    "Gate",
    {
        "max": Number,
        "min": Number,
        "max_drop": Annotated[Number, Field(ge=0)],
        "max_ratio": Annotated[Number, Field(gt=0)],
        "no_worse_than": Selector,
        "margin": Annotated[Number, Field(ge=0)],
        "where": Selector,
    },
    metric=Text,
)
Recipe = _optional(
    "Recipe",
    {
        "version": _one_of((1,)),
        "model": Text,
        "quantize": Quantize,
        "matrix": Matrix,
        "variants": list[Variant],  # type: ignore[valid-type]
        "gates": list[Gate],  # type: ignore[valid-type]
        "allow_skip": bool,
    },
    eval=Eval,
)
SECTIONS = {"quantize": Quantize, "matrix": Matrix, "variants": Variant, "eval": Eval, "gates": Gate}
SECTIONS |= {"where": Selector, "no_worse_than": Selector}


def validate(document: Document, model: type[Model]) -> Model:
    """Raises for the first fault. An unknown key comes first, since it often explains a missing one."""
    try:
        return model.model_validate(document.value)
    except ValidationError as errors:
        fault = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = fault["loc"][: 2 if fault["loc"][:2] == ("eval", "data") else None]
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
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema"} | Recipe.model_json_schema()) + "\n"


if __name__ == "__main__":
    print(json_schema(), end="")
