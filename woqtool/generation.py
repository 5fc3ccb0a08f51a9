"""Writing text with a checkpoint, on either engine."""

import re
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from woqtool.calls import public, require_keywords
from woqtool.checkpoint.reader import DEFAULT_PATH, Checkpoint
from woqtool.engine.chat import render_chat
from woqtool.engine.interface import Decoding, Tokens, leading_tokens
from woqtool.engine.sampling import GenerationOptions, Sampling
from woqtool.engine.text_stream import TextStream
from woqtool.errors import InputError, first_line
from woqtool.models.engines import load_checkpoint_engine
from woqtool.option import as_tuple, options_of, select, with_keywords
from woqtool.progress import notice
from woqtool.runtime.options import RuntimeOptions

MAX_PROMPT_CHARACTERS = 10_000_000
LONG_PROMPT_CHARACTERS = 100_000  # beyond this, no more of one is tokenized than can fit

Prompt = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # the new ones, with the stop token if there was one
    prompt_tokens: int
    stop_reason: str  # "stop_token", "stop_string", "max_new_tokens" or "context"
    seed: int | None  # None when greedy
    seconds_to_first_token: float
    tokens_per_s: float | None  # after the first, over the whole batch
    runtime: dict[str, Any]


class Generator:
    """A loaded checkpoint. The keywords are `woq generate`'s options."""

    @public
    @with_keywords(select(RuntimeOptions))
    def __init__(self, path: str | Path = DEFAULT_PATH, **options: Any) -> None:
        chosen = RuntimeOptions(**options)
        self._engine = load_checkpoint_engine(Checkpoint(path), chosen)
        self._context = chosen.context or self._engine.max_context

    @property
    def has_chat_template(self) -> bool:
        return bool(self._engine.tokenizer.chat_template)

    @public
    def generate(self, prompt: Prompt, *, on_text: Callable[[str], object] | None = None, **options: Any) -> Generation:
        """`on_text` gets the text as it comes. The other keywords are those of `generate_batch`."""
        request = _checked(options)
        tokens = self._encode(prompt, request)
        return self._generate([tokens], self._room(len(tokens), request.max_new_tokens), on_text, request)[0]

    @public
    def generate_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[Generation]:
        """A prompt is a text, or a list of chat messages. Takes chat, system, max_new_tokens, stop, temperature,
        top_k, top_p and seed."""
        request = _checked(options)
        encoded = [self._encode(prompt, request) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        rooms = [self._room(len(tokens), request.max_new_tokens) for tokens in encoded]
        batches = {  # one, unless some prompts nearly fill the context
            room: iter(
                self._generate([t for t, r in zip(encoded, rooms, strict=True) if r == room], room, None, request)
            )
            for room in set(rooms)
        }
        return [next(batches[room]) for room in rooms]

    def _generate(
        self, encoded: list[list[int]], most: int, on_text: Callable[[str], object] | None, request: GenerationOptions
    ) -> list[Generation]:
        engine, stops = self._engine, as_tuple(request.stop or ())
        seed = secrets.randbelow(2**32) if request.seed is None else request.seed
        streams, times = [TextStream(engine.tokenizer, prompt, stops) for prompt in encoded], []

        def done(index: int, tokens: Tokens) -> bool:
            times.append(time.perf_counter())
            if tokens[-1] in engine.stop_tokens:
                return True
            if (text := streams[index].push(tokens[-1])) and on_text:
                on_text(text)
            return streams[index].stopped

        started = time.perf_counter()
        sampling = Sampling(request.temperature, request.top_k, request.top_p).to_transformers()
        outputs = engine.generate(encoded, Decoding(most, done, sampling, seed))
        for stream in streams:
            if (text := stream.finish()) and on_text:
                on_text(text)
        first, later = times[len(encoded) - 1], len(times) - len(encoded)

        def reason(stream: TextStream, tokens: Tokens) -> str:
            if stream.stopped:
                return "stop_string"
            if tokens[-1] in engine.stop_tokens:
                return "stop_token"
            return "max_new_tokens" if most == request.max_new_tokens else "context"

        return [
            Generation(
                stream.text,
                tokens,
                len(prompt),
                reason(stream, tokens),
                seed if request.temperature else None,
                first - started,
                later / (times[-1] - first) if later else None,
                engine.runtime,
            )
            for prompt, tokens, stream in zip(encoded, outputs, streams, strict=True)
        ]

    def _encode(self, prompt: Prompt, request: GenerationOptions) -> list[int]:
        tokenizer, is_chat = self._engine.tokenizer, request.chat or not isinstance(prompt, str)
        request.require_chat_for_system(is_chat)
        text = self._in_template(prompt, request.system) if is_chat else str(prompt)
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise InputError(f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
        if re.search("[\ud800-\udfff]", text):
            raise InputError("The prompt is not valid UTF-8. Save it as UTF-8.")
        limit = self._context if len(text) > LONG_PROMPT_CHARACTERS else None
        if limit and len(leading_tokens(text, tokenizer, limit + 1)) > limit:
            raise InputError(f"The prompt has more tokens than the context holds, {limit}. Shorten it.")
        tokens = tokenizer.encode(text, add_special_tokens=not is_chat)
        if not tokens:
            raise InputError("The prompt is empty, and this model has no token to start from. Give some text.")
        return tokens

    def _in_template(self, prompt: Prompt, system: str | None) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
            raise InputError(
                "A prompt is a text, or a list of messages that have a role and content each. "
                "For several prompts, use generate_batch."
            )
        if not self.has_chat_template:
            way_out = "Leave out --chat." if isinstance(prompt, str) else "Give the prompt as text."
            raise InputError(f"{self._engine.label} has no chat template. {way_out}")
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        goes_on = messages[-1]["role"] == "assistant"  # its last words are the start of the answer
        try:
            return render_chat(
                self._engine.tokenizer, messages, add_generation_prompt=not goes_on, continue_final_message=goes_on
            )
        except Exception as error:
            raise InputError(f"The chat template refuses this conversation: {first_line(error)}.") from error

    def _room(self, prompt_tokens: int, wanted: int) -> int:
        if self._context is None:
            return wanted
        if prompt_tokens > self._context:
            raise InputError(
                f"The prompt has {prompt_tokens} tokens, and the context holds {self._context}. Shorten it."
            )
        room = self._context - prompt_tokens + 1  # the last new token is never fed back
        if room < wanted:
            notice(f"The context of {self._context} leaves room for {room} new tokens, not {wanted}.")
        return min(room, wanted)


def _checked(options: Mapping[str, Any]) -> GenerationOptions:
    require_keywords("generate", options, options_of(GenerationOptions))
    return GenerationOptions(**options)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)
