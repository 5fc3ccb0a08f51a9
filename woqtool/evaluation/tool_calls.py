"""Finds the tool calls in an answer, and checks them against the tools that were offered."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from woqtool.base.errors import InputError, first_line
from woqtool.engines.readers import Parts, TemplateReader
from woqtool.tokenization.reply_formats import ReplyFormat

CALL_KEYS = re.compile(r"""["'](arguments|parameters)["']\s*:""")  # These betray a call that was left as content.

Call = tuple[str, Any]  # a function's name and its arguments


class Tools:
    """The tools of one chat. Raises InputError if one has no name, or no valid schema."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        import jsonschema
        import referencing

        self._validators = {}
        try:
            for function in (tool.get("function", tool) for tool in tools):
                schema = function.get("parameters") or {}
                kind = jsonschema.validators.validator_for(schema)
                kind.check_schema(schema)
                # With a registry of its own, a validator never fetches a schema's `$ref` from the network.
                self._validators[function["name"]] = kind(schema, registry=referencing.Registry())
        except (jsonschema.SchemaError, AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"A tool needs a name, and a JSON Schema as its parameters: {first_line(error)}."
            ) from None

    def valid_calls(self, parts: Parts) -> list[Call] | None:
        """Returns an answer's calls, or None if one names no tool or doesn't fit the tool's schema."""
        from referencing.exceptions import Unresolvable

        try:
            calls = [(call["name"], json.loads(call["arguments"])) for call in parts.calls]
            fits = all(
                isinstance(arguments, dict) and self._validators[name].is_valid(arguments) for name, arguments in calls
            )
        except (ValueError, KeyError, RecursionError):
            return None
        except Unresolvable as error:
            raise InputError(f"A tool's schema refers to {error.ref}, which it doesn't contain. Inline that.") from None
        return calls if fits else None


def parse_answer(replies: ReplyFormat, prompt: str, tools: list[Any] | None, text: str, has_ended: bool) -> Parts:
    """Sorts a model's raw answer into content, reasoning and calls, as `woq serve` does."""
    if (template := replies.for_request(has_tools=bool(tools))) is None:
        return Parts(text)
    reader = TemplateReader(template, prompt, tools or [])
    if not has_ended:
        reader.cut_short()
    return reader.read(text, is_last=True)


def holds_unparsed_call(replies: ReplyFormat, content: str) -> bool:
    """Whether an answer's content has the start of a tool call, which the parser has then failed to read."""
    rule = replies.call_field or {}
    marks = [rule["open"]] if isinstance(rule.get("open"), str) else rule.get("open", [])
    patterns = [*map(re.escape, marks), *filter(None, [rule.get("open_pattern")])]
    return any(re.search(pattern, content) for pattern in (*patterns, CALL_KEYS))
