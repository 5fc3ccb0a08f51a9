"""The parts of the made-up conversations with which woq finds out what a chat template does."""

from collections.abc import Mapping, Sequence
from typing import Any

from woqtool.tokenization.chat import Message, render_chat
from woqtool.tokenization.interface import Tokenizer

QUESTION = {"role": "user", "content": "Go."}
CONVERSATION = [
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Why?"},
]


def tool(name: str, description: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def tool_call(call_id: str, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_exchange(calls: Sequence[Message], result: Message, **fields: str) -> list[Message]:
    """Returns an assistant's message with these calls and `fields`, and then a copy of `result` for each call."""
    results = [{"role": "tool", "content": "", "tool_call_id": call["id"], **result} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls, **fields}, *results]


def try_render(tokenizer: Tokenizer, messages: Sequence[Message], **variables: Any) -> str | None:
    """Returns the prompt for the next answer, or None if there is no template or if the template fails."""
    try:
        return render_chat(tokenizer, messages, **{"add_generation_prompt": True, **variables})
    except Exception:  # A template is code, and may fail in any way.
        return None
