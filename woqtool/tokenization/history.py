"""Puts an assistant's earlier reasoning and tool calls where a chat template looks for them. Most templates silently
drop what they don't expect, so woq tries each place on a few sample turns."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from woqtool.tokenization.chat import Message
from woqtool.tokenization.interface import Tokenizer
from woqtool.tokenization.reply_formats import THINK, ReplyFormat, sample_tool_use, written_sample

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class HistoryStyle:
    """The form in which one chat template takes an assistant's earlier turns."""

    reply_format: ReplyFormat
    reasoning_keys: tuple[str, ...]  # the REASONING_KEYS that the template reads
    null_content: bool = False  # The template writes a message's calls only if its content is null.
    text_arguments: bool = False  # The template takes a call's arguments as JSON text.
    calls_in_content: bool = False  # The template has no place for calls, and expects them as the model wrote them.
    one_call: bool = False  # The template takes one call in each message.
    one_text: bool = False  # The template takes reasoning or content beside a call, but not both.

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        turns = _with_single_calls(messages) if self.one_call else messages
        return [part for turn in turns for part in (self._answer(turn) if turn["role"] == "assistant" else [turn])]

    def _answer(self, message: Message) -> list[Message]:
        answer = {key: value for key, value in message.items() if key not in (*REASONING_KEYS, "tool_calls")}
        reasoning: Any = next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)
        calls = list(message.get("tool_calls") or [])
        if reasoning and calls and answer["content"] and self.one_text:
            reasoning, answer["content"] = f"{reasoning}\n\n{answer['content']}", ""
        if reasoning and self.reply_format.thought == ("[THINK]", "[/THINK]"):  # Mistral keeps it in the content.
            answer["content"] = f"[THINK]{reasoning}[/THINK]{answer['content']}"
        elif reasoning is not None:
            answer |= dict.fromkeys(self.reasoning_keys or REASONING_KEYS[:1], reasoning)
        if not calls:
            return [answer]
        if self.calls_in_content:
            written = self.reply_format.written_calls([call.get("function", call) for call in calls])
            is_inline = reasoning and not self.reasoning_keys and self.reply_format.thought == THINK
            thought = f"{THINK[0]}\n{reasoning.strip()}\n{THINK[1]}" if is_inline else ""
            return [answer | {"content": "\n".join(filter(None, (thought, answer["content"], written)))}]
        if self.text_arguments:
            calls = [{**call, "function": _with_text_arguments(call.get("function", call))} for call in calls]
        if self.null_content:
            return [*([answer] if answer["content"] else []), answer | {"content": None, "tool_calls": calls}]
        return [answer | {"tool_calls": calls}]


def history_style(tokenizer: Tokenizer, source: str, reply_format: ReplyFormat) -> HistoryStyle:
    """Finds the style in which the arguments of sample calls reach the prompt. `source` is the template's text."""
    keys = tuple(key for key in REASONING_KEYS if re.search(rf"""[.'"]{key}\b""", source))
    usual = HistoryStyle(reply_format, keys)

    def written(style: HistoryStyle, *values: str, content: str = "") -> str:
        chat = sample_tool_use(values, content=content, reasoning_content="So.")
        return written_sample(tokenizer, style.adapted(chat), null_content=style.null_content)

    styles = (
        replace(usual, null_content=null, text_arguments=text) for null in (False, True) for text in (False, True)
    )
    style = next((style for style in styles if "Lisbon" in written(style, "Lisbon")), None)
    if style is None:
        return replace(usual, calls_in_content=True)
    one_call = "Quito" not in written(style, "Lisbon", "Quito")
    return replace(style, one_call=one_call, one_text=not written(style, "Lisbon", content="Wait."))


def _with_text_arguments(function: Message) -> dict[str, Any]:
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**function, "arguments": text}


def _with_single_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Splits a message with parallel calls into one message for each call, each followed by its result."""
    rest = list(reversed(messages))
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls") or []) < 2:
            yield message
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for place, call in enumerate(calls):
            yield {**({"role": "assistant", "content": ""} if place else message), "tool_calls": [call]}
            if results:
                own = (at for at, result in enumerate(results) if result.get("tool_call_id") == call.get("id"))
                yield results.pop(next(own, 0))
        yield from results
