"""How a model writes its reasoning and tool calls, as a response template for transformers' parser. If the model ships
none, woq renders a sample call with the chat template, and looks that up in a table of known formats."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from woqtool.base.errors import InputError
from woqtool.tokenization.chat import Message
from woqtool.tokenization.interface import Tokenizer
from woqtool.tokenization.samples import QUESTION, tool, tool_call, tool_exchange, try_render

NAME = r"(?P<name>[\w.-]+)"
# How the parser builds a call: from a name and the content, from one JSON object, or from each item of a list.
NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
WHOLE = {"content": "json", "transform": {"function": "{content}"}}
LISTED = {"transform_each": True, "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}}


def _xml_arguments(pattern: str) -> dict[str, Any]:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}} | NAMED


# The rule that parses a tool call, by a text that identifies the format in a rendered sample. The first match wins.
CALLS: dict[str, dict[str, Any]] = {
    "<function=probe>": {  # Qwen3.5
        "open_pattern": rf"\s*<tool_call>\s*<function={NAME}>",
        "close": "</tool_call>",
        **_xml_arguments(r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
    },
    "<arg_key>": {  # GLM
        "open_pattern": rf"\s*<tool_call>{NAME}",
        "close": "</tool_call>",
        **_xml_arguments(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    },
    "<tool_call>": {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", **WHOLE},  # Hermes, Qwen, Granite 4
    "[ARGS]": {  # Mistral
        "open_pattern": rf"\[TOOL_CALLS\]{NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        **NAMED,
    },
    "[TOOL_CALLS]": {"open": "[TOOL_CALLS]", "content": "json", **LISTED},  # older Mistral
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
THINK = ("<think>", "</think>")
# The texts that open and close reasoning, by a text that identifies them in the chat template's source.
THOUGHTS = {
    "<|channel|>analysis": ("<|channel|>analysis<|message|>", "<|end|>"),
    "<|channel>thought": ("<|channel>thought", "<channel|>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "</think>": THINK,
}
# The channels of gpt-oss that hold the answer.
CHANNELS = {"open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"], "close": "<|end|>"}
TOOL = tool("probe", "A test.", {"type": "object", "properties": {}})


@dataclass(frozen=True)
class ReplyFormat:
    template: Mapping[str, Any]  # the response template
    shows_tools: bool  # whether the chat template describes a request's tools to the model
    thought: tuple[str, str] | None  # the texts that open and close the model's reasoning
    sample: str  # what the chat template writes for a tool, a call and its result

    @property
    def call_field(self) -> Mapping[str, Any] | None:
        """The response template's rule for a tool call, if it is known how the model writes one."""
        return self.template["fields"].get("tool_calls")

    @property
    def lists_calls(self) -> bool:
        """Whether one opening mark is followed by a list of calls."""
        return bool(self.call_field and self.call_field.get("transform_each"))

    @property
    def writes_bare_calls(self) -> bool:
        """Whether a call is JSON with no mark before it and its arguments under `parameters`, as Llama 3's is."""
        return "content.parameters" in json.dumps(self.call_field)

    def call_opening(self, marks: Mapping[int, str]) -> int | None:
        """Returns the id of the mark with which a tool call starts, if that is one of `marks`."""
        field = self.call_field or {}
        opening = field.get("open") or field.get("open_pattern", "").removeprefix(r"\s*").replace("\\", "")
        first = opening if isinstance(opening, str) else opening[0]
        return next((token for token, mark in marks.items() if first.startswith(mark)), None)

    def written_calls(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Writes calls as the model does, for a chat template that takes them only as an answer's text."""
        field = self.call_field or {}
        calls = [{"name": function.get("name"), "arguments": function.get("arguments", {})} for function in functions]
        if field.get("content") == "python-call-list":
            return f"{field['open']}[{', '.join(map(_python_call, calls))}]{field['close']}"
        if self.lists_calls:
            return field.get("open", "") + json.dumps(calls, ensure_ascii=False)
        form = "<tool_call>\n{}\n</tool_call>" if field.get("close") == "</tool_call>" else "{}"
        return "\n".join(form.format(json.dumps(call, ensure_ascii=False)) for call in calls)

    def for_request(self, has_tools: bool) -> dict[str, Any] | None:
        """Returns the response template for a request, or None if its reply can hold nothing but content."""
        fields = {name: field for name, field in self.template["fields"].items() if has_tools or name != "tool_calls"}
        return {**self.template, "fields": fields} if fields.keys() - {"content"} else None

    def mentions(self, special_token: str) -> bool:
        """Whether the response template holds this token's text, ignoring the backslashes of regular expressions."""
        return special_token.replace("\\", "") in json.dumps(self.template, ensure_ascii=False).replace("\\", "")


def reply_format(tokenizer: Tokenizer, chat_template: str, declared: Any) -> ReplyFormat:
    """Returns a model's format. `declared` is the response template in tokenizer_config.json, if there is one."""
    chat = sample_tool_use(["value"])
    asked, answered, finished = (written_sample(tokenizer, chat[:length]) for length in (1, 2, 3))
    sample = "\n".join([asked, answered, finished])
    thought = next((marks for mark, marks in THOUGHTS.items() if mark in chat_template), None)
    if declared:
        if not isinstance(declared, Mapping) or not isinstance(declared.get("fields"), Mapping):
            raise unreadable_template("it has no fields")
        return ReplyFormat(declared, "probe" in asked, thought, sample)
    fields: dict[str, Any] = {"content": CHANNELS if "<|channel|>final" in chat_template else {}}
    if calls := next((field for mark, field in CALLS.items() if mark in asked + answered), None):
        fields["tool_calls"] = calls | {"repeats": True}
    opened = ""
    if thought:
        fields["reasoning_content"] = {"open": thought[0], "close": thought[1]}
        opened = rf"(?:{re.escape(thought[0])}\s*)?"
    # The parser skips the whole prompt, except for an opening of reasoning at its end.
    template = {"start_anchor_pattern": rf"\A.*?(?={opened}\Z)", "fields": fields}
    return ReplyFormat(template, "probe" in asked, thought, sample)


def sample_tool_use(values: Sequence[str], **fields: str) -> list[Message]:
    """Returns a question, an answer that has `fields` and calls TOOL once with each value, and the calls' results."""
    calls = [tool_call(f"12345678{place}", "probe", {"key": value}) for place, value in enumerate(values)]
    return [QUESTION, *tool_exchange(calls, {"content": "Done."}, **fields)]


def written_sample(tokenizer: Tokenizer, messages: Sequence[Message], **options: Any) -> str:
    """Returns what the chat template writes for these messages with TOOL on offer, or "" if it refuses them."""
    return try_render(tokenizer, messages, continue_final_message=False, tools=[TOOL], **options) or ""


def unreadable_template(cause: str) -> InputError:
    return InputError(
        f"The response_template in tokenizer_config.json can't be read: {cause}. Mend it, and quantize the model again."
    )


def _python_call(call: Mapping[str, Any]) -> str:
    arguments = call["arguments"].items() if isinstance(call["arguments"], Mapping) else ()
    values = (f"{key}={json.dumps(x, ensure_ascii=False) if isinstance(x, str) else repr(x)}" for key, x in arguments)
    return f"{call['name']}({', '.join(values)})"
