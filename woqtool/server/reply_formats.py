"""How a model writes its reasoning and its tool calls, as a response template for transformers' parser.

A model that ships such a template is read by it. For the others, the chat template tells: it is made to write a call.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from woqtool.engine.interface import Tokenizer
from woqtool.engine.prompts import chat_prompt
from woqtool.errors import InputError, first_line

NAME = r"(?P<name>[\w.-]+)"
NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
WHOLE = {"content": "json", "transform": {"function": "{content}"}}
LISTED = {"transform_each": True, "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}}


def _tags(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}} | NAMED


# By a mark in what the chat template writes. The first that is found counts.
CALLS: dict[str, dict[str, Any]] = {
    "<function=probe>": {  # Qwen3.5
        "open_pattern": rf"\s*<tool_call>\s*<function={NAME}>",
        "close": "</tool_call>",
        **_tags(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
    },
    "<arg_key>": {  # GLM
        "open_pattern": rf"\s*<tool_call>{NAME}",
        "close": "</tool_call>",
        **_tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    },
    "<tool_call>": {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", **WHOLE},  # Hermes, Qwen, Granite 4
    "[ARGS]": {  # Mistral
        "open_pattern": rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        **NAMED,
    },
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]", "content": "json", **LISTED},  # its older form
    "<|tool_call>call:": {  # Gemma 4
        "open_pattern": rf"<\|tool_call>call:{NAME}",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        **NAMED,
    },
    "<|tool_call|>": {"open": "<|tool_call|>", "close": "<|/tool_call|>", "content": "json", **LISTED},  # Granite 3
    "List of tools: ": {  # LFM2
        "open": "<|tool_call_start|>",
        "close": "<|tool_call_end|>",
        "content": "python-call-list",
        **LISTED,
    },
    "to=functions.probe": {  # gpt-oss
        "open_pattern": rf"to=functions\.{NAME}(?:<\|channel\|>|<\|constrain\|>|[ \w])*<\|message\|>",
        "close": ["<|call|>", "<|end|>"],
        "content": "json",
        **NAMED,
    },
    '{"name": "probe", "parameters"': {  # Llama 3
        "open_pattern": r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name|type)")',
        "content": "json",
        "transform": {"function": {"name": "{content.name}", "arguments": "{content.parameters}"}},
    },
}
# What opens and closes reasoning, by a mark in the chat template.
THOUGHTS = {
    "<|channel|>analysis": ("<|channel|>analysis<|message|>", "<|end|>"),
    "<|channel>thought": ("<|channel>thought", "<channel|>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "</think>": ("<think>", "</think>"),
}
CHANNELS = {"open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"], "close": "<|end|>"}

TOOL = {"name": "probe", "description": "A test.", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
QUESTION = {"role": "user", "content": "Go."}


@dataclass(frozen=True)
class ReplyFormat:
    template: Mapping[str, Any]
    shows_tools: bool  # whether the chat template tells the model of them

    @property
    def reads_calls(self) -> bool:
        return "tool_calls" in self.template["fields"]

    def for_request(self, has_tools: bool) -> dict[str, Any] | None:
        """None if there is only content to read."""
        fields = {name: field for name, field in self.template["fields"].items() if has_tools or name != "tool_calls"}
        return {**self.template, "fields": fields} if fields.keys() - {"content"} else None

    def mentions(self, special_token: str) -> bool:
        """Escapes aside."""
        return special_token.replace("\\", "") in json.dumps(self.template, ensure_ascii=False).replace("\\", "")


def reply_format(tokenizer: Tokenizer, chat_template: str, declared: Any) -> ReplyFormat:
    asked = _written(tokenizer, [QUESTION])
    if declared:
        return ReplyFormat(_checked(declared), "probe" in asked)
    answered = _written(tokenizer, [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}])
    fields: dict[str, Any] = {"content": CHANNELS if "<|channel|>final" in chat_template else {}}
    if calls := next((field for mark, field in CALLS.items() if mark in asked + answered), None):
        fields["tool_calls"] = calls | {"repeats": True}
    opened = ""
    if thought := next((marks for mark, marks in THOUGHTS.items() if mark in chat_template), None):
        fields["reasoning_content"] = {"open": thought[0], "close": thought[1]}
        opened = rf"(?:{re.escape(thought[0])}\s*)?"
    # Of the prompt, the parser needs only a thought that the template has opened.
    return ReplyFormat({"start_anchor_pattern": rf"\A.*?(?={opened}\Z)", "fields": fields}, "probe" in asked)


def _written(tokenizer: Tokenizer, messages: list[Any]) -> str:
    try:
        return chat_prompt(tokenizer, messages, False, tools=[{"type": "function", "function": TOOL}])
    except InputError:
        return ""


def _checked(declared: Any) -> Mapping[str, Any]:
    from transformers.utils.chat_parsing import ResponseParser

    try:
        ResponseParser(declared, prefix="")
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The response_template in tokenizer_config.json can't be read: {first_line(error)}. "
            "Mend it, and quantize the model again."
        ) from error
    return declared
