"""Options, each declared once as a dataclass field, from which the command line, Python API and recipes derive."""

import dataclasses
import itertools
import math
import re
import typing
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, signature
from numbers import Real
from typing import Any, TypeVar

from woqtool.base.errors import InputError
from woqtool.base.text import parse_bytes

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Values:
    """The values that an option accepts."""

    description: str  # completes "--option must be ..."
    holds: Callable[[Any], bool]  # whether a value is valid
    metavar: str
    json_schema: dict[str, Any]
    typed_as: Any = str  # the type that the command line's parser is given
    words: Collection[object] = ()  # the choices, if any; `read` then ignores case and converts digits to a number
    parse: Callable[[Any], Any] | None = None  # a parser that replaces the rules of `read`

    def read(self, value: Any) -> Any:
        """Converts what a person typed to a value, without validating it."""
        if self.parse:
            return self.parse(value)
        if not isinstance(value, str) or not (self.words or self.typed_as is int):
            return value
        word = value.strip().lower()
        return int(word) if word.isdecimal() and len(word) < 20 else word


def one_of(words: Collection[object]) -> Values:
    def holds(value: object) -> bool:
        return any(value == word and type(value) is type(word) for word in words)

    names = list(map(str, words))
    return Values(f"one of {', '.join(names)}", holds, "|".join(names), {"enum": list(words)}, words=words)


def whole(least: int = 1, most: int = 2**31 - 1) -> Values:
    schema = {"type": "integer", "minimum": least, "maximum": most}
    description = f"a whole number from {least} to {most:,}"
    return Values(description, lambda value: type(value) is int and least <= value <= most, "N", schema, int)


def real(least: float, most: float = math.inf, metavar: str = "X") -> Values:
    def holds(value: Any) -> bool:
        return isinstance(value, Real) and least <= value <= most and math.isfinite(value)  # type: ignore[operator]

    bounded = math.isfinite(most)
    description = f"a number from {least:g} to {most:g}" if bounded else f"a number of {least:g} or more"
    schema = {"type": "number", "minimum": least} | ({"maximum": most} if bounded else {})
    return Values(description, holds, metavar, schema, float)


def text(metavar: str) -> Values:
    return Values("a text", lambda value: isinstance(value, str), metavar, {"type": "string"})


def matching(pattern: str, description: str, metavar: str) -> Values:
    def holds(value: object) -> bool:
        return isinstance(value, str) and bool(re.fullmatch(pattern, value))

    return Values(description, holds, metavar, {"type": "string", "pattern": f"^{pattern}$"})


def texts(metavar: str) -> Values:
    """Accepts a list of non-empty strings. A single string stands for a list of one."""

    def holds(value: object) -> bool:
        return isinstance(value, Collection) and all(isinstance(item, str) and item for item in as_tuple(value))

    schema = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    return Values("a text that isn't empty, or a list of such", holds, metavar, schema, list[str])


def _read_size(value: Any) -> Any:
    if isinstance(value, str):
        value = parse_bytes(f"{value.strip()} B" if value.strip().isdecimal() else value) or value
    return int(value) if isinstance(value, float) and 1 <= value < math.inf else value


SIZE = Values(
    "a size in bytes, or with MB, GB, MiB or GiB",
    whole(most=2**50).holds,
    "SIZE",
    {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string"}]},
    parse=_read_size,
)
FLAG = Values("true or false", lambda value: value in (True, False, None), "", {"type": "boolean"}, bool)


@dataclass(frozen=True)
class Option:
    values: Values
    help: str
    panel: str | None = None  # the section of --help that lists the option
    has_presets: bool = False  # whether --for may set the option before its default applies
    annotation: Any = None  # the type in the Python API, if it differs from the field's
    field: str = ""
    default: Any = None

    @property
    def key(self) -> str:
        """Returns the option's name in a recipe, without the underscore that ends a field such as `for_`."""
        return self.field.rstrip("_")

    @property
    def flag(self) -> str:
        return flag_of(self.key)


def option(default: Any, values: Values, help: str, **details: Any) -> Any:
    """Returns a dataclass field that declares an option. `details` are further fields of Option."""
    return dataclasses.field(default=default, metadata={"option": Option(values, help, **details)})


def options_of(*owners: Any) -> dict[str, Option]:
    found = {}
    for field in itertools.chain(*map(dataclasses.fields, owners)):
        if one := field.metadata.get("option"):
            one = replace(one, field=field.name, default=field.default, annotation=one.annotation or field.type)
            found[one.key] = one
    return found


def check_options(settings: Any) -> None:
    """Raises if an option of `settings` is invalid. None is valid only where it is the default."""
    for one in options_of(settings).values():
        if (value := getattr(settings, one.field)) is not None or one.default is not None:
            require(one.flag, value, one.values)


def require(name: str, value: object, values: Values) -> None:
    if not values.holds(value):
        raise InputError(f"{name} must be {values.description}, not {value!r}.")


def take(given: dict[str, Any], owner: Any) -> dict[str, Any]:
    """Removes the options of the dataclass `owner` from `given`, and returns them."""
    return {one.field: given.pop(one.field) for one in options_of(owner).values() if one.field in given}


def flag_of(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def as_tuple(values: Any) -> tuple[Any, ...]:
    """Returns the values without duplicates. A string counts as one value."""
    return (values,) if isinstance(values, str) else tuple(dict.fromkeys(values))


def select(owner: Any, *keys: str) -> list[Option]:
    """Returns the options of a dataclass that have these keys, or all its options if no key is given."""
    found = options_of(owner)
    return [found[key] for key in keys or found]


def _as_keyword(one: Option) -> tuple[Any, Any]:
    return (one.annotation | None, None) if one.has_presets else (one.annotation, one.default)


def with_keywords(
    *groups: Sequence[Option], declare: Callable[[Option], tuple[Any, Any]] = _as_keyword
) -> Callable[[Function], Function]:
    """Decorates a function, so that its signature lists these options in place of `**options`. Parameters that it
    already names are kept. `declare` returns an option's annotation and default."""

    def decorate(function: Function) -> Function:
        named, hints = signature(function), typing.get_type_hints(function, include_extras=True)
        parameters = [own for own in named.parameters.values() if own.kind is not own.VAR_KEYWORD]
        for one in itertools.chain(*groups):
            if one.field not in named.parameters:
                hint, default = declare(one)
                hints[one.field] = hint
                parameters.append(Parameter(one.field, Parameter.KEYWORD_ONLY, default=default, annotation=hint))
        function.__signature__ = named.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__annotations__ = hints
        return function

    return decorate
