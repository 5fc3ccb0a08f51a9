"""Chats with a server as its users do, so that its own template, tokenizer and parsers take part."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from woqtool.base.errors import InputError, MachineError
from woqtool.base.progress import progress
from woqtool.engines.readers import Parts
from woqtool.engines.remote.client import Client, Refused, concurrently
from woqtool.engines.remote.description import LLAMA_SERVER, OLLAMA, Description
from woqtool.tokenization.chat import Message

TOP_COUNTS = (20, 5, 1)  # how many top tokens to ask for: vLLM's default limit, OpenAI's, and the fewest of any use
LEAST_TOP = 5  # With fewer top tokens, the bound on KL is too loose to gate on.
GREETING = [{"role": "user", "content": "The quick brown fox doesn't jump over 12 lazy dogs."}]
SWITCH = "enable_thinking"
PROBE_TOKENS = 8  # Servers list no log-probabilities for the marks of reasoning, or for part of a character.
# llama-server and Ollama answer with the status 500 and such words if they can't parse what the model wrote.
UNPARSED = re.compile(r"does not match the expected|failed to parse input|pars(e|ing) tool call", re.IGNORECASE)
TOO_LONG = re.compile(r"context|too long|too large|too many tokens|maximum.*length", re.IGNORECASE)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    most_tokens: int
    tools: Sequence[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # the chat template's switch for thinking, if any
    is_alone: bool = False  # whether no other request of woq's may run beside it


@dataclass(frozen=True)
class Listed:
    """A token in a server's log-probabilities."""

    id: int | None
    spelling: bytes
    log_probability: float
    top: tuple["Listed", ...] = ()  # the likeliest tokens at its position


@dataclass(frozen=True)
class Answer:
    parts: Parts = field(default_factory=Parts)
    has_ended: bool = True  # False if a limit on tokens cut it short
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    listed: Sequence[Listed] = ()
    unparsed: str | None = None  # the server's error, if it couldn't parse what its model wrote
    refusal: str | None = None  # the server's error, if it refused the request
    is_aborted: bool = False  # Ollama gives up on an answer that repeats one token 30 times.
    masks_each_byte: bool = False  # whether each byte of a partial character is listed as one U+FFFD, as by Ollama

    @property
    def text(self) -> str:
        """The answer for people to read: its content, or else its calls, or else its reasoning."""
        calls = " ".join(f"{call['name']}({call['arguments']})" for call in self.parts.calls)
        return " ".join(filter(None, [self.parts.content, calls])) or self.parts.reasoning


class ChatServer:
    def __init__(self, client: Client, description: Description) -> None:
        self.client, self.description, self.label = client, description, client.url
        self.fingerprint: str | None = None  # the `system_fingerprint` of the latest reply

    @cached_property
    def top_count(self) -> int:
        """How many top tokens the server lists for each that it writes. Raises InputError if that is too few."""
        cause = "gives none"
        for count in (count for count in TOP_COUNTS if count >= LEAST_TOP):
            answer = self.answer(Chat(GREETING, PROBE_TOKENS), count)
            if answer.parts.reasoning and not answer.listed:  # Some servers list nothing for reasoning.
                answer = self.answer(Chat(GREETING, PROBE_TOKENS, variables={SWITCH: False}), count)
            if answer.refusal:
                cause = f"refuses to give them ({answer.refusal})"
                continue
            most = max((len(token.top) for token in answer.listed), default=0)
            # An answer that is empty, unparsed or not yet a whole character shows nothing either way.
            if most >= LEAST_TOP or not (answer.listed or answer.text.strip("\ufffd")):
                return min(most, count) or count
            cause = f"gives only its top {most}, of the {LEAST_TOP} or more that are needed" if most else "gives none"
            break
        raise InputError(
            f"woq needs the log-probabilities of the tokens that a server writes, and {self.label} {cause}. "
            "Turn them on or upgrade the server, or use the task chat_health, which needs none."
        )

    def answer(self, chat: Chat, top_count: int = 0) -> Answer:
        """Returns the greedy answer. The server's other sampling settings stay as its users get them."""
        body = self._request(chat) | ({"logprobs": True, "top_logprobs": top_count} if top_count else {})
        try:
            return self.client.ask("/chat/completions", body, self._read, is_final=UNPARSED.search)
        except Refused as error:
            return Answer(unparsed=error.cause) if UNPARSED.search(error.cause) else Answer(refusal=error.cause)

    def count_prompt(self, chat: Chat) -> int | None:
        """Returns the tokens that the server reads for a chat, or None if it doesn't say. It may raise Refused."""
        usage = self.client.ask("/chat/completions", self._request(chat), lambda reply: dict(reply.get("usage") or {}))
        return count if type(count := usage.get("prompt_tokens")) is int and count else None

    def each_answer(self, title: str, chats: Sequence[Chat], top_count: int = 0) -> Iterator[tuple[int, Answer]]:
        """Yields each chat's index and answer. The chats that are alone come first, in order, and then the others are
        sent several at once."""
        alone = [index for index, chat in enumerate(chats) if chat.is_alone]
        together = [index for index, chat in enumerate(chats) if not chat.is_alone]
        ask = partial(self.answer, top_count=top_count)
        with progress(title, len(chats)) as advance:
            for indices, send in ((alone, map), (together, concurrently)):
                for index, answer in zip(indices, send(ask, [chats[index] for index in indices]), strict=True):
                    advance(1)
                    yield index, answer

    def answers(self, task: str, chats: Sequence[Chat], top_count: int = 0) -> list[Answer]:
        """Returns the answers to all of a task's chats. Raises if the server refuses one, or keeps failing."""
        found: dict[int, Answer] = {}
        try:
            for index, answer in self.each_answer(f"The server's answers for {task}", chats, top_count):
                self._require_accepted(task, answer)
                found[index] = answer
        except MachineError as error:
            raise MachineError(f"{error} It had answered {len(found)} of the {len(chats)} chats of {task}.") from None
        return [found[index] for index in range(len(chats))]

    def prompt_of(self, chat: Chat) -> str | None:
        """Returns the prompt that the server's template writes, if the server can show that."""
        body, client = self._request(chat), self.client
        with suppress(Exception):
            if self.description.program == LLAMA_SERVER:
                return client.without_key(client.ask_once(f"{client.root}/apply-template", body)["prompt"])
            if self.description.program == OLLAMA:
                body |= {"_debug_render_only": True, "max_tokens": 1}
                reply = client.ask_once(f"{client.url}/chat/completions", body)
                return client.without_key(reply["_debug_info"]["rendered_template"])
        return None

    def _require_accepted(self, task: str, answer: Answer) -> None:
        if answer.refusal:
            is_long = TOO_LONG.search(answer.refusal)
            way_out = "Give it a longer context, or lower --context." if is_long else "Check its model and template."
            raise InputError(f"{self.label} refuses a chat of {task} ({answer.refusal}). {way_out}")

    def _request(self, chat: Chat) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.description.name, "messages": list(map(_as_sent, chat.messages))}
        body |= {"max_tokens": chat.most_tokens, "temperature": 0} | ({"tools": chat.tools} if chat.tools else {})
        if not chat.variables:
            return body
        if self.description.program == OLLAMA:  # Its models think unless told not to.
            return body | ({} if any(chat.variables.values()) else {"reasoning_effort": "none"})
        return body | {"chat_template_kwargs": chat.variables}

    def _read(self, reply: Mapping[str, Any]) -> Answer:
        choice, usage, text = reply["choices"][0], reply.get("usage") or {}, self.client.without_key
        message = choice["message"]
        self.fingerprint = str(reply.get("system_fingerprint") or "") or None
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [{"name": text(x["name"]), "arguments": text(_as_json(x.get("arguments")))} for x in functions]
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        parts = Parts(text(message.get("content") or ""), text(reasoning), calls)
        read, written = (int(usage.get(key) or 0) or None for key in ("prompt_tokens", "completion_tokens"))
        listed = list(map(_read_listed, (choice.get("logprobs") or {}).get("content") or ()))
        is_ollama, reason = self.description.program == OLLAMA, choice.get("finish_reason")
        is_aborted = is_ollama and not reason
        has_ended = reason != "length" and not is_aborted
        return Answer(parts, has_ended, read, written, listed, is_aborted=is_aborted, masks_each_byte=is_ollama)


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def _as_sent(message: Message) -> Message:
    """Writes an earlier tool call as OpenAI's API wants it: with a type, and with its arguments as JSON text."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        sent = {"name": function.get("name"), "arguments": _as_json(function.get("arguments"))}
        calls.append({"type": "function", "function": sent} | ({"id": call["id"]} if "id" in call else {}))
    return {**message, "tool_calls": calls} if calls else message


def _read_listed(entry: Mapping[str, Any]) -> Listed:
    top = tuple(_read_listed({**other, "top_logprobs": None}) for other in entry.get("top_logprobs") or ())
    value = float(entry["logprob"])
    if not value <= 1e-3 or sum(math.exp(other.log_probability) for other in top) > 1.05:
        raise ValueError("its log-probabilities are no such numbers")
    spelling = bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode(errors="replace")
    return Listed(entry["id"] if type(entry.get("id")) is int else None, spelling, value, top)
