"""Reads the record layouts of common fine-tuning data sets as text or as a conversation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from itertools import cycle
from typing import Any

from woqtool.data.files import Cell, as_typed, parse_structure
from woqtool.tokenization.chat import Message

TEXT_FIELDS = ("text", "content")
CHAT_FIELDS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "data")
QUESTION_FIELDS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
CONTEXT_FIELDS = ("input", "context")  # text that goes with an instruction, as in Alpaca and Dolly
ANSWER_FIELDS = (
    "output",
    "response",
    "completion",
    "chosen",
    "answer",
    "solution",
    "target",
    "targets",
    "assistant",
    "answers",
)
SYSTEM_FIELDS = ("system", "system_prompt")
LIST_FIELDS = (*CHAT_FIELDS, "tools", "history", "answers", "targets")
ROLES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
SHAPES = "a text, messages with a role and content each, ShareGPT's conversations, or a prompt with its completion"


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] = field(default_factory=list)
    is_pair: bool = False  # whether this is one question and its answer, which also make sense as plain text


def read_record(record: Mapping[str, Any]) -> str | Conversation | None:
    """Returns "" for a blank record, and None for an unknown layout. An empty field counts as absent, since a table's
    rows have every column."""
    named = {key.strip().lower(): _unpacked(key.strip().lower(), value) for key, value in record.items()}
    fields = {key: value for key, value in named.items() if value not in (None, "", [])}
    system: list[Message] = [{"role": "system", "content": _text(text)} for text in _values(fields, SYSTEM_FIELDS)[:1]]
    tools = fields["tools"] if isinstance(fields.get("tools"), list) else []
    chats = [_turns(value) for value in _values(fields, CHAT_FIELDS)]
    if messages := next(filter(None, chats), None):
        if messages[-1]["role"] == "user" and "chosen" in fields:  # Preference data stores the answer separately.
            messages += _messages(fields["chosen"], "assistant") or []
        return Conversation(_with_system(system, messages), tools)
    if isinstance(fields.get("text"), str):
        return fields["text"]
    asked = next((name for name in QUESTION_FIELDS if name in fields), None)
    answers = _values(fields, ANSWER_FIELDS)
    if answers and (asked or isinstance(answers[0], list)):
        question = _text(fields.get(str(asked), []))
        if isinstance(question, str):
            context = _values(fields, tuple(name for name in CONTEXT_FIELDS if name != asked))
            question = "\n\n".join(str(_text(part)) for part in (question, *context))
        start, end = _messages(question, "user") or [], _messages(_first(answers[0]), "assistant")
        if not end:
            return None
        start = start if end[0]["role"] == "assistant" else []  # In preference data, `chosen` repeats the prompt.
        is_pair = isinstance(question, str) and not isinstance(answers[0], list)
        return Conversation(_with_system(system, [*_history(fields), *start, *end]), tools, is_pair)
    if texts := [text for text in _values(fields, (*TEXT_FIELDS, "chosen")) if isinstance(text, str)]:
        return texts[0]
    if asked and not any(name in named for name in ANSWER_FIELDS):  # prompts alone, as for reinforcement learning
        prompt = _messages(fields[asked], "user")
        return Conversation(_with_system(system, prompt), tools, isinstance(fields[asked], str)) if prompt else None
    known = (*TEXT_FIELDS, *CHAT_FIELDS, *ANSWER_FIELDS)
    return "" if any(name in named and name not in fields for name in known) else None


def has_question(record: Mapping[str, Any]) -> bool:
    """Distinguishes a record that lacks only its answer from a blank record."""
    return any(name.strip().lower() in QUESTION_FIELDS and value for name, value in record.items())


def field_names(record: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} (empty)" if value in (None, "", []) else name for name, value in record.items())


def _unpacked(name: str, value: Any) -> Any:
    """Parses a table's cell if it holds messages, or if its column is one of LIST_FIELDS. Other cells stay as typed."""
    if not isinstance(value, Cell):
        return value
    found = parse_structure(value) if name != "text" else None
    if found is not None and name in LIST_FIELDS:
        return found
    turns = found if isinstance(found, list) else [found]
    has_speakers = turns and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)
    return found if has_speakers and _messages(found, "user") else str(value)


def _text(value: Any) -> Any:
    return as_typed(value) if isinstance(value, int | float | date) else value


def _values(fields: Mapping[str, Any], names: tuple[str, ...]) -> list[Any]:
    return [fields[name] for name in names if name in fields]


def _with_system(system: list[Message], messages: list[Message]) -> list[Message]:
    return messages if messages[0]["role"] == "system" else [*system, *messages]


def _history(fields: Mapping[str, Any]) -> list[Message]:
    """Returns the messages in Alpaca's field `history`, which lists earlier turns as pairs of texts."""
    pairs = fields["history"] if isinstance(fields.get("history"), list) else []
    pairs = [pair for pair in pairs if isinstance(pair, list) and len(pair) == 2]
    return [
        {"role": role, "content": _text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _first(answers: Any) -> Any:
    """Returns the first answer if there are several right ones, as in SQuAD."""
    answers = answers["text"] if isinstance(answers, Mapping) and isinstance(answers.get("text"), list) else answers
    return answers[0] if isinstance(answers, list) and answers and isinstance(_text(answers[0]), str) else answers


def _turns(value: Any) -> list[Message] | None:
    """Returns the messages in one of CHAT_FIELDS, or None if the field holds something else, such as an id."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_structure(value)
    if isinstance(value, Mapping) and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    if not isinstance(value, list):
        return None
    if all(isinstance(turn, Mapping) and {"input", "output"} <= turn.keys() for turn in value):  # XTuner's layout
        value = [turn[side] for turn in value for side in ("input", "output")]
    if len(value) > 1 and all(isinstance(turn, str) for turn in value):
        return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), value)]
    return _messages(value, "user")


def _messages(turns: Any, role: str) -> list[Message] | None:
    """Returns `turns` as messages, or None if they aren't messages. A single text becomes one message from `role`."""
    if isinstance(_text(turns), str):
        return [{"role": role, "content": _text(turns)}]
    messages: list[Message] = []
    for turn in turns if isinstance(turns, list) else [turns]:
        if not isinstance(turn, Mapping):
            return None
        message = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
        speaker = turn.get("role") or turn.get("from")
        content = _text(turn.get("content")) or _text(turn.get("value")) or _text(turn.get("text")) or ""
        if not isinstance(speaker, str) or not (turn.keys() & {"content", "value", "text", "tool_calls"}):
            return None
        messages.append(message | {"role": ROLES.get(speaker.lower(), speaker.lower()), "content": content})
    return messages
