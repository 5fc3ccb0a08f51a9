"""The conversations of the chat tasks. Each assistant's turn, written or still to be written, is a passage."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from woqtool.base.errors import InputError, first_line
from woqtool.data.files import read_records
from woqtool.data.records import Conversation, has_question, read_record
from woqtool.evaluation.scores import RECORD_CHARACTERS, Record
from woqtool.tokenization.chat import Message, render_chat, text_of
from woqtool.tokenization.interface import Tokenizer

CONTEXT = 2048  # in tokens, unless --context is given
MAX_TURNS = 20_000
THINKING_TOKENS = 4096  # added to a task's limit on new tokens under --thinking on

Turn = dict[str, Any]  # the `messages` so far, the `tools`, and the assistant's `reply` unless the model is to write it


def read_turns(task: str, path: Path, limit: int | None) -> list[Turn]:
    most = min(limit, MAX_TURNS + 1) if limit else MAX_TURNS + 1
    turns = list(islice(_turns(task, path), most))
    if not 0 < len(turns) <= MAX_TURNS:
        raise InputError(f"{task} takes from 1 to {MAX_TURNS:,} turns. Give other data, or a lower --limit.")
    return turns


def _turns(task: str, path: Path) -> Iterator[Turn]:
    for number, record in enumerate(read_records(path, task), 1):
        found = read_record(record)
        if found == "" and has_question(record):
            raise InputError(
                f"Record {number} of {path} has an empty answer, so {task} has nothing to score there. Fill it in, or "
                "remove the record. For the float model to answer, leave out the answer's field."
            )
        if isinstance(found, str):
            found = Conversation([{"role": "user", "content": found}] if found.strip() else [])
        if found is None:
            raise InputError(
                f"Record {number} of {path} is no prompt or conversation. Its fields are: {', '.join(record)}."
            )
        messages, tools = found.messages, found.tools or None
        for place, message in enumerate(messages):
            if place and message["role"] == "assistant":
                with suppress(ValueError, TypeError):  # `render` reports content that isn't text.
                    if not text_of(message["content"]).strip() and not message.get("tool_calls"):
                        raise InputError(
                            f"Record {number} of {path} has an assistant's turn with neither text nor tool calls, so "
                            f"{task} has nothing to score there. Fill in that turn, or remove it."
                        )
                yield {"messages": messages[:place], "tools": tools, "reply": message}
        if messages and messages[-1]["role"] != "assistant":
            yield {"messages": messages, "tools": tools, "reply": None}


def record_of(place: int, turn: Turn) -> Record:
    return {"passage": place, "prompt": str(turn["messages"][-1]["content"])[-RECORD_CHARACTERS:]}


def prompt_tokens(tokenizer: Tokenizer, turn: Turn, variables: Mapping[str, Any]) -> list[int]:
    """Returns the tokens of a turn's prompt as a chat server makes them, with a BOS only if the template writes one."""
    text = render(tokenizer, turn["messages"], tools=turn["tools"], add_generation_prompt=True, **variables)
    if not (tokens := tokenizer.encode(text, add_special_tokens=False)):
        raise InputError("The chat template writes nothing for one of the conversations. Correct the template.")
    return tokens


def fitted(tokenizer: Tokenizer, turn: Turn, variables: Mapping[str, Any], room: int) -> Turn:
    """Returns the turn with a prompt of at most `room` tokens, if it can have one. A server takes no tokens, so the
    longest message loses its start until the prompt fits."""
    messages = list(turn["messages"])
    while (length := len(prompt_tokens(tokenizer, turn | {"messages": messages}, variables))) > room:
        texts = [text_of(message.get("content")) for message in messages]
        place = max(range(len(texts)), key=lambda index: len(texts[index]))
        if len(texts[place]) <= 1:
            break
        kept = min(len(texts[place]) * room // length, len(texts[place]) * 7 // 8)
        messages[place] = {**messages[place], "content": texts[place][-max(kept, 1) :]}
    return turn | {"messages": messages}


def require_template(task: str, tokenizer: Tokenizer) -> None:
    if not tokenizer.chat_template:
        raise InputError(f"{task} needs a chat template, and the model has none. Use the task fidelity.")


def render(tokenizer: Tokenizer, messages: list[Message], **options: Any) -> str:
    try:
        return render_chat(tokenizer, messages, **options)
    except Exception as error:
        raise InputError(f"The chat template refuses a conversation: {first_line(error)}.") from error
