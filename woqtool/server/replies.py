"""Writes a request's deltas as OpenAI's JSON: each as a streamed chunk, or all as one body."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from woqtool.engines.readers import Parts
from woqtool.server.choice import Choice, Delta, Scored
from woqtool.server.model import ServedModel
from woqtool.server.schema import Request

Json = dict[str, Any]


@dataclass
class Reply(ABC):
    model: ServedModel
    request: Request
    choices: list[Choice]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __post_init__(self) -> None:
        self._written: dict[int, int] = {}
        self._offsets: Counter[int] = Counter()  # each choice's characters so far, in a completion
        self._calls: Counter[int] = Counter()  # each choice's tool calls so far, in a chat
        self._heading = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self.model.names[0],
            "system_fingerprint": f"{self.model.engine.runtime['engine_version']} {self.model.digest}",
        }

    def chunk(self, delta: Delta) -> Json | None:
        is_first = delta.index not in self._written
        self._written[delta.index] = delta.written
        if not (is_first or delta.finish_reason or delta.scored or delta.parts != Parts()):
            return None
        chunk = self._heading | {"object": self.chunk_object, "choices": [self._choice(delta, is_first)]}
        options = self.request.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return self._heading | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self, deltas: list[Delta]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in self.choices]
        for delta in deltas:
            by_choice[delta.index].append(delta)
            self._written[delta.index] = delta.written
        choices = [self._choice(_joined(own), True) for own in by_choice]
        return self._heading | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _choice(self, delta: Delta, is_first: bool) -> Json: ...

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self.request.return_tokens_as_token_ids else self.model.vocabulary.name(token)

    def _usage(self) -> Json:
        firsts = self.choices[:: self.request.n]  # A prompt counts once, however many choices it has.
        prompt, written = sum(len(choice.task.prompt) for choice in firsts), sum(self._written.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(choice.reused for choice in firsts)},
        }


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _choice(self, delta: Delta, is_first: bool) -> Json:
        logprobs = None if self.choices[delta.index].task.top_count is None else self._logprobs(delta)
        text = delta.parts.content
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, delta: Delta) -> Json:
        offsets, echo = [], self.choices[delta.index].task.echo or ""
        for scored in delta.scored:
            offsets.append(self._offsets[delta.index])
            if not echo.startswith(self.model.chat.special.get(scored.token, ""), min(offsets[-1], len(echo))):
                continue  # A special token is in the text only where the prompt spells it out.
            written = self.model.vocabulary.bytes_of(scored.token)
            # Offsets count characters, so UTF-8's continuation bytes are left out.
            self._offsets[delta.index] += sum(not 0x80 <= byte < 0xC0 for byte in written)
        return {
            "tokens": [self._name(scored.token) for scored in delta.scored],
            "token_logprobs": [scored.logprob for scored in delta.scored],
            "top_logprobs": [self._top(scored) for scored in delta.scored],
            "text_offset": offsets,
        }

    def _top(self, scored: Scored) -> dict[str, float] | None:
        """Returns the top tokens and the chosen one by name. Of tokens with the same name, the likeliest is kept."""
        if scored.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            top.setdefault(self._name(token), logprob)
        return top


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _choice(self, delta: Delta, is_first: bool) -> Json:
        parts, streams = delta.parts, self.request.stream
        message: Json = {"role": "assistant", "content": None if parts.calls else ""} if is_first else {}
        if parts.content:
            message["content"] = parts.content
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        for function in parts.calls:
            place = {"index": self._calls[delta.index]} if streams else {}
            self._calls[delta.index] += 1
            call_id = secrets.token_hex(5)[:9]  # Mistral's template needs exactly nine characters.
            call = {"id": call_id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(place | call)
        logprobs = None
        if self.choices[delta.index].task.top_count is not None:
            logprobs = {"content": list(map(self._scored, delta.scored)), "refusal": None}
        key = "delta" if streams else "message"
        return {"index": delta.index, key: message, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _scored(self, scored: Scored) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": [*self.model.vocabulary.bytes_of(token)]}

        return entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*other) for other in scored.top]}


def _joined(deltas: list[Delta]) -> Delta:
    parts = Parts(
        "".join(delta.parts.content for delta in deltas),
        "".join(delta.parts.reasoning for delta in deltas),
        [call for delta in deltas for call in delta.parts.calls],
    )
    return replace(deltas[-1], parts=parts, scored=[scored for delta in deltas for scored in delta.scored])
