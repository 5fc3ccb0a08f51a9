"""Sorts an answer's text, as it comes, into content, reasoning and tool calls."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from woqtool.base.errors import first_line
from woqtool.tokenization.reply_formats import THINK, unreadable_template

FIELDS = {"content": "content", "reasoning_content": "reasoning", "reasoning": "reasoning", "thinking": "reasoning"}
PARSE_ERRORS = (ValueError, KeyError, TypeError, RecursionError)


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, str]] = field(default_factory=list)  # Each has a name, and arguments as JSON text.


class PlainReader:
    def read(self, text: str, is_last: bool) -> Parts:
        return Parts(text)

    def cut_short(self) -> None:
        """Notes that the next text is the last, though the model has not ended its answer."""


class TemplateReader(PlainReader):
    """Parses an answer by the model's response template. A tool call that can't be parsed, or is cut short, becomes
    content, as does all that follows it."""

    def __init__(self, template: Mapping[str, Any], prompt: str, tools: list[Any]) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        try:
            self._parser: Any = ResponseParser(dict(template), prefix=prompt, tools=tools)
        except (ValueError, TypeError) as error:
            raise unreadable_template(first_line(error)) from error
        self.is_reasoning = False
        for event in self._parser.initial_events:
            self._follow(event)
        self._call = ""  # the text of the tool call that is open
        self._begun: set[str] = set()  # the parts whose leading white space has been stripped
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
        """Adds the events of `parse` to `parts`, and returns whether the parser is still usable."""
        try:
            events, text = parse(), ""
            for event in events:
                self._add(event, parts)
        except PARSE_ERRORS:
            parts.content += self._call + text
            self._parser = None
        return self._parser is not None

    def _follow(self, event: Mapping[str, Any]) -> None:
        self.is_reasoning = FIELDS.get(event["field"]) == "reasoning" and event["type"] != "region_close"

    def _add(self, event: Mapping[str, Any], parts: Parts) -> None:
        self._follow(event)
        if event["field"] == "tool_calls":
            self._call += event.get("text", "")
            if event["type"] == "region_close":
                if self._is_cut and self._is_closing:
                    raise ValueError("the call may lack arguments")
                parts.calls += calls_of(event["value"])
                self._call = ""
        elif event["type"] == "region_chunk":
            part = FIELDS.get(event["field"], "content")
            if text := event["text"] if part in self._begun else event["text"].lstrip():
                self._begun.add(part)
                setattr(parts, part, getattr(parts, part) + text)


class ThinkWriter:
    """Writes a model's reasoning between <think> and </think>, whichever markers the model itself uses."""

    def __init__(self, reader: TemplateReader) -> None:
        self._reader, self._is_open = reader, False

    def read(self, text: str, is_last: bool) -> str:
        parts = self._reader.read(text, is_last)
        written = parts.reasoning
        if written and not self._is_open:
            written, self._is_open = THINK[0] + written, True
        if self._is_open and (parts.content or not (self._reader.is_reasoning or is_last)):
            written, self._is_open = f"{written}{THINK[1]}\n\n", False
        return written + parts.content


def calls_of(parsed: Any) -> list[dict[str, str]]:
    functions = [call["function"] for call in (parsed if isinstance(parsed, list) else [parsed])]
    if not all(isinstance(function["name"], str) for function in functions):
        raise TypeError("a call has no name")
    return [{"name": function["name"], "arguments": _as_json(function.get("arguments", {}))} for function in functions]


def _as_json(arguments: Any) -> str:
    return json.dumps(json.loads(arguments) if isinstance(arguments, str) else arguments, ensure_ascii=False)
