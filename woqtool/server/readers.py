"""Sorts an answer's text, as it comes, into content, reasoning and tool calls."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

FIELDS = {"content": "content", "reasoning_content": "reasoning", "reasoning": "reasoning", "thinking": "reasoning"}
PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError)


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, str]] = field(default_factory=list)  # a name, and arguments as JSON


class PlainReader:
    def read(self, text: str, is_last: bool) -> Parts:
        return Parts(text)

    def cut_short(self) -> None:
        """The next text is the last, though the model has not ended its answer."""


class ForcedCallReader(PlainReader):
    """For an answer that a schema holds to one call. One that is cut short is no call, and becomes content."""

    def __init__(self) -> None:
        self._text = ""

    def read(self, text: str, is_last: bool) -> Parts:
        self._text += text
        try:
            return Parts(calls=_calls({"function": json.loads(self._text)}) if is_last else [])
        except PARSE_ERRORS:
            return Parts(self._text)


class TemplateReader(PlainReader):
    """A call that can't be parsed, or is cut short, becomes content, as does all that follows it."""

    def __init__(self, template: Mapping[str, Any], prompt: str, tools: list[Any]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser: Any = ResponseParser(dict(template), prefix=prompt, tools=tools)
        self._call = ""  # the text of the one that is open
        self._begun: set[str] = set()
        self._is_cut = self._is_closing = False

    def cut_short(self) -> None:
        self._is_cut = True

    def read(self, text: str, is_last: bool) -> Parts:
        parts = Parts()
        if self._parser is None:
            return Parts(text)
        if self._take(lambda: self._parser.feed(text), text, parts) and is_last:
            self._is_closing = True
            self._take(lambda: self._parser.finalize()[1], "", parts)
        return parts

    def _take(self, parse: Callable[[], list[dict[str, Any]]], text: str, parts: Parts) -> bool:
        try:
            events, text = parse(), ""
            for event in events:
                self._add(event, parts)
        except PARSE_ERRORS:
            parts.content += self._call + text
            self._parser = None
        return self._parser is not None

    def _add(self, event: Mapping[str, Any], parts: Parts) -> None:
        if event["field"] == "tool_calls":
            self._call += event.get("text", "")
            if event["type"] == "region_close":
                if self._is_cut and self._is_closing:
                    raise ValueError("the call may lack arguments")
                parts.calls += _calls(event["value"])
                self._call = ""
        elif event["type"] == "region_chunk":
            part = FIELDS.get(event["field"], "content")
            if text := event["text"] if part in self._begun else event["text"].lstrip():
                self._begun.add(part)
                setattr(parts, part, getattr(parts, part) + text)


def _calls(parsed: Any) -> list[dict[str, str]]:
    functions = [call["function"] for call in (parsed if isinstance(parsed, list) else [parsed])]
    if not all(isinstance(function["name"], str) for function in functions):
        raise TypeError("a call has no name")
    return [{"name": function["name"], "arguments": _as_json(function.get("arguments", {}))} for function in functions]


def _as_json(arguments: Any) -> str:
    return json.dumps(json.loads(arguments) if isinstance(arguments, str) else arguments, ensure_ascii=False)
