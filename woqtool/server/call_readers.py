"""Reads the tool calls that a schema constrains."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from woqtool.engines.readers import PARSE_ERRORS, Parts, PlainReader, TemplateReader, calls_of
from woqtool.server.constraints import Constraint

OPENING_CHARACTERS = 400  # No opening of a call, with its function's name, is longer.


class JsonCallReader(PlainReader):
    """Reads an answer that a schema constrains from its first token: calls, or else a value for `response_format`.
    A call that is cut short is no call, and becomes content."""

    def __init__(self, opening: str, names: Collection[str]) -> None:
        self._opening, self._text = opening, ""
        self._starts = [*filter(None, [opening]), *(f'{{"name": "{name}", "arguments": ' for name in names)]

    def read(self, text: str, is_last: bool) -> Parts:
        text, self._text = self._text + text, ""
        self._starts = [start for start in self._starts if start.startswith(text[: len(start)])]
        if self._starts and not is_last:
            self._text = text
            return Parts()
        with suppress(*PARSE_ERRORS):
            if self._starts:
                return Parts(calls=_calls(json.loads(text.removeprefix(self._opening))))
        return Parts(text)


@dataclass
class StrictCallReader(PlainReader):
    """Lets the model write freely until it opens a call, and then sets the `constraint` until that call is complete.
    The call must be JSON even if the model has a syntax of its own, since a schema can be enforced only on JSON."""

    new_reader: Callable[[str], TemplateReader]
    prompt: str
    field: Mapping[str, Any]  # the response template's rule for a call
    # Maps each function's name to its arguments' constraint, if a call's opening names the function. Otherwise the one
    # key is None, and its constraint covers the whole call.
    constraints: Mapping[str | None, Constraint]

    def __post_init__(self) -> None:
        self._reader = self.new_reader(self.prompt)
        self._opening = re.compile(self.field.get("open_pattern") or _any_of(self.field["open"]), re.DOTALL)
        self._closing = _any_of(self.field.get("close", []))
        self.constraint: Constraint | None = None
        self._free = ""  # What the model has written outside its reasoning, since the last call opened.
        self._opened: Any = None  # The match of the opening of the call that is being constrained.
        self._held = ""  # The JSON of that call so far, which is held back until it is complete.
        self._unclosed: str | None = None  # The content after a constrained call, until its closing marker.

    def cut_short(self) -> None:
        self._reader.cut_short()

    def accept(self, token: int) -> None:
        if self.constraint and self.constraint.accept(token):
            self.constraint = None

    def read(self, text: str, is_last: bool) -> Parts:
        if self._opened:
            return self._read_held(text, is_last)
        self._free = "" if self._reader.is_reasoning else self._free + text
        begun = self._hold_if_opened(is_last)
        parts = self._reader.read(text.removesuffix(begun or ""), is_last and begun is None)
        parts.content = self._after_closing(parts.content)
        if begun is not None:
            held = self._read_held("", is_last)
            parts.content, parts.calls = parts.content + held.content, parts.calls + held.calls
        return parts

    def _hold_if_opened(self, is_last: bool) -> str | None:
        """Returns the text after the opening of a call that is now constrained, or None if none has opened."""
        opened = self._opening.search(self._free, max(len(self._free) - OPENING_CHARACTERS, 0))
        name = opened.groupdict().get("name") if opened else None
        if not opened or (name and opened.end("name") == len(self._free) and not is_last):  # The name may still grow.
            return None
        begun, self._free = self._free[opened.end() :], ""
        if not (constraint := self.constraints.get(name)):
            return None
        resumed = constraint.after(begun)  # The token that ended the opening may have begun the JSON.
        self._opened, self._held = opened, begun if resumed else ""
        self.constraint = None if resumed and resumed.is_complete else resumed or constraint.copy()
        return begun

    def _read_held(self, text: str, is_last: bool) -> Parts:
        self._held = (self._held + text).lstrip()
        with suppress(*PARSE_ERRORS):
            if not self.constraint:
                value, end = json.JSONDecoder().raw_decode(self._held)
                name = self._opened.groupdict().get("name")
                calls = _calls({"name": name, "arguments": value} if name else value)
                self._opened, self._reader, self._unclosed = None, self.new_reader(""), "" if self._closing else None
                rest = self.read(self._held[end:], is_last)
                return Parts(rest.content, rest.reasoning, calls + rest.calls)
        return Parts(self._opened[0] + self._held) if is_last else Parts()

    def _after_closing(self, content: str) -> str:
        """Leaves out the markers with which the model closes a constrained call, and the white space around them."""
        if self._unclosed is None:
            return content
        self._unclosed += content
        rest = re.split(rf"(?:{self._closing})\s*(?=\S)", self._unclosed, maxsplit=1)[1:]
        self._unclosed = None if rest else self._unclosed
        return "".join(rest)


def _calls(value: Any) -> list[dict[str, str]]:
    calls = value if isinstance(value, list) else [value]
    return calls_of([{"function": {"arguments": call.get("parameters", {})} | call} for call in calls])


def _any_of(texts: str | list[str]) -> str:
    return "|".join(map(re.escape, [texts] if isinstance(texts, str) else texts))
