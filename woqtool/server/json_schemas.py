"""Rewrites the JSON Schemas that clients send into the keywords that llguidance can enforce."""

import re
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_DEPTH = 50
MAX_UNIQUE_CHOICES = 5  # Every order of every subset is listed, which makes 326 arrays.
MAX_RULE_CHARACTERS = 2_000_000  # the total size of the rules that rewriting adds
MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
NESTED = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains"),
)
UNENFORCED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[bB]")
ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
# These formats are pydantic's. Any other format, such as `path`, only describes a string, as the standard has it.
OTHER_FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": UUID.format(version)} for version in range(1, 9)},
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}
KEY_FORMATS = {"uuid": UUID.format("[1-8]"), "date": "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$"}


def enforceable(root: Schema, home: str, is_strict: bool) -> Schema:
    """Returns the schema for use at the JSON pointer `home` of a larger one.

    Whatever fits the result fits the original. The exception is a keyword that can't be rewritten: if the schema
    `is_strict` it is kept, for llguidance to refuse, and otherwise it is dropped.
    """
    added = 0

    def rewritten(schema: Any, depth: int) -> Any:
        nonlocal added
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(schema, list):
            return [rewritten(item, depth + 1) for item in schema]
        if not isinstance(schema, dict):
            return schema
        own = {key: value for key, value in schema.items() if key not in ("$id", "$schema", "x-guidance")}
        rules = [*_format_rules(own), *_name_rules(own, root), *_unique_rules(own, root), *_union_rules(own, is_strict)]
        if (added := added + len(str(rules))) > MAX_RULE_CHARACTERS:
            raise ValueError(f"its keys and unique items take more than {MAX_RULE_CHARACTERS:,} characters to list")
        if any(branch.get("type") == "number" for branch in own.get("anyOf", []) if isinstance(branch, dict)):
            own["anyOf"] = [branch for branch in own["anyOf"] if not _has_lookaround(branch)]  # pydantic's Decimal
        if not is_strict:
            dropped = (*UNENFORCED, "pattern") if _has_lookaround(own) else UNENFORCED
            own = {key: value for key, value in own.items() if key not in dropped}
        for key, value in own.items():
            if key in MAPS and isinstance(value, dict):
                own[key] = {name: rewritten(item, depth + 1) for name, item in value.items()}
            elif key in NESTED:
                own[key] = rewritten(value, depth + 1)
            elif key == "$ref" and isinstance(value, str) and value.startswith("#"):
                own[key] = home + value[1:]
        return own | {"allOf": [*own.get("allOf", []), *rules]} if rules else own

    return rewritten(root, 0)


def arguments_schema(parameters: Schema) -> Schema:
    """Returns the schema of a function's arguments, which are an object without keys that the function doesn't list."""
    schema = {key: value for key, value in parameters.items() if key != "$ref"} | _resolved(parameters, parameters)
    is_composed = schema.keys() & {"$ref", "anyOf", "oneOf", "allOf", "patternProperties", "propertyNames"}
    is_listed = ("properties" in schema or not schema) and not is_composed
    return {"type": "object"} | ({"additionalProperties": False} if is_listed else {}) | schema


def _resolved(schema: Any, root: Schema) -> Schema:
    """Follows references within `root`. One that leads nowhere is left for llguidance to name."""
    for _ in range(MAX_DEPTH):
        if not isinstance(schema, dict) or not str(schema.get("$ref")).startswith("#/"):
            break
        target: Any = root
        for part in unquote(schema["$ref"]).split("/")[1:]:
            target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            break
        schema = target
    return schema if isinstance(schema, dict) else {"not": {}} if schema is False else {}


def _choices(schema: Mapping[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


# Each of the next four functions takes its keyword out of the schema, and yields schemas that say the same.


def _format_rules(schema: Schema) -> Iterator[Schema]:
    if schema.get("format", "uri") not in ENFORCED_FORMATS and (rule := OTHER_FORMATS.get(schema.pop("format"))):
        yield rule


def _name_rules(schema: Schema, root: Schema) -> Iterator[Schema]:
    names = _resolved(schema.get("propertyNames"), root)
    branches = [_choices(_resolved(branch, root)) or [] for branch in names.get("anyOf", [])]
    if names.keys() == {"anyOf"} and all(branches):
        names = {"enum": [name for branch in branches for name in branch]}
    if names.keys() & {"$ref", "anyOf", "oneOf", "allOf", "not"}:
        return
    form = names.get("format", "")
    found = (names.get("pattern"), KEY_FORMATS.get(form) or OTHER_FORMATS.get(form, {}).get("pattern"))
    patterns = [pattern for pattern in found if pattern]
    if names.keys() & {"minLength", "maxLength"}:
        patterns.append(rf"^[\s\S]{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
    if len(patterns) + bool(schema.get("patternProperties")) > 1:  # llguidance allows a key only one pattern.
        return
    if (choices := _choices(names)) is not None:
        yield {"properties": dict.fromkeys(map(str, choices), True), "additionalProperties": False}
    if patterns:
        yield {"patternProperties": {patterns[0]: True}, "additionalProperties": False}
    schema.pop("propertyNames", None)


def _unique_rules(schema: Schema, root: Schema) -> Iterator[Schema]:
    choices = _choices(_resolved(schema.get("items"), root))
    if schema.get("uniqueItems") and schema.get("maxItems") not in (0, 1):
        if choices is None or len(choices) > MAX_UNIQUE_CHOICES or len(str(choices)) > MAX_RULE_CHARACTERS / 1000:
            return
        yield {"enum": [list(some) for count in range(len(choices) + 1) for some in permutations(choices, count)]}
    schema.pop("uniqueItems", None)


def _union_rules(schema: Schema, is_strict: bool) -> Iterator[Schema]:
    """Rewrites `oneOf` as `anyOf`, since llguidance takes `oneOf` only if no value fits two branches. A strict schema
    is rewritten only if it has a discriminator, which makes the two the same."""
    if "oneOf" in schema and isinstance(discriminator := schema.get("discriminator"), dict):
        yield {"required": [discriminator.get("propertyName")]}
    elif is_strict:
        return
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")


def _has_lookaround(schema: Any) -> bool:
    return isinstance(schema, dict) and LOOKAROUND.search(str(schema.get("pattern"))) is not None
