"""`Generator`, which writes text with a checkpoint on the native or the torch engine."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from woqtool.base.calls import public, require_keywords
from woqtool.base.errors import InputError
from woqtool.base.option import as_tuple, options_of, select, with_keywords
from woqtool.base.progress import notice
from woqtool.engines.choice import load_checkpoint_engine
from woqtool.engines.interface import Decoding
from woqtool.engines.kv_cache import PrefixCache
from woqtool.engines.readers import TemplateReader, ThinkWriter
from woqtool.engines.sampling import GenerationOptions, Sampling
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import DEFAULT_PATH, Checkpoint
from woqtool.tokenization.chat_format import ChatFormat, Conversation
from woqtool.tokenization.interface import Tokens
from woqtool.tokenization.prompts import prompt_tokens
from woqtool.tokenization.reply_formats import THINK
from woqtool.tokenization.text_stream import TextStream

KEPT_PREFIXES = 2  # The KV caches of earlier calls let a conversation's next turn start where its last one ended.

Prompt = str | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # the new tokens, including the stop token if there was one
    prompt_tokens: int
    stop_reason: str  # "stop_token", "stop_string", "max_new_tokens" or "context"
    seed: int | None  # None when greedy
    seconds_to_first_token: float
    tokens_per_s: float | None  # the rate of the whole batch, after its first tokens
    runtime: dict[str, Any]


@dataclass(frozen=True)
class _Encoded:
    tokens: list[int]
    chat_text: str | None = None  # The rendered chat, if a new answer follows it.


class Generator:
    """A loaded checkpoint. The keywords are `woq generate`'s options."""

    @public
    @with_keywords(select(RuntimeOptions))
    def __init__(self, path: str | Path = DEFAULT_PATH, **options: Any) -> None:
        chosen = RuntimeOptions(**options)
        checkpoint = Checkpoint(path)
        self._engine = load_checkpoint_engine(checkpoint, chosen)
        self._generation_config = checkpoint.json_file(fmt.FILES + "generation_config.json")
        self._prefixes = PrefixCache(KEPT_PREFIXES)
        self._context = chosen.context or self._engine.max_context

    @property
    def has_chat_template(self) -> bool:
        return bool(self._engine.tokenizer.chat_template)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling settings of the model's generation config, as keywords for `generate`."""
        return asdict(Sampling.of_model(self._generation_config))

    @property
    def context(self) -> int | None:
        return self._context

    @public
    def count_tokens(self, prompt: Prompt, **options: Any) -> int:
        """Returns the number of tokens in the prompt, as `generate` would encode it."""
        return len(self._encode(prompt, _checked(options)).tokens)

    @public
    def generate(self, prompt: Prompt, *, on_text: Callable[[str], object] | None = None, **options: Any) -> Generation:
        """Continues one prompt, and calls `on_text` with each new piece. Takes the keywords of `generate_batch`."""
        request = _checked(options)
        encoded = self._encode(prompt, request)
        return self._generate([encoded], self._room(len(encoded.tokens), request.max_new_tokens), on_text, request)[0]

    @public
    def generate_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[Generation]:
        """Continues each prompt, which is a text or a list of chat messages. Takes chat, system, max_new_tokens, stop,
        temperature, top_k, top_p, min_p, repetition_penalty, thinking and seed."""
        request = _checked(options)
        encoded = [self._encode(prompt, request) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        rooms = [self._room(len(prompt.tokens), request.max_new_tokens) for prompt in encoded]
        results = {}
        for room in set(rooms):  # This makes one batch, unless some prompts nearly fill the context.
            batch = [prompt for prompt, own in zip(encoded, rooms, strict=True) if own == room]
            results[room] = iter(self._generate(batch, room, None, request))
        return [next(results[room]) for room in rooms]

    def _generate(
        self, encoded: list[_Encoded], most: int, on_text: Callable[[str], object] | None, request: GenerationOptions
    ) -> list[Generation]:
        engine, stops = self._engine, as_tuple(request.stop or ())
        seed = secrets.randbelow(2**32) if request.seed is None else request.seed
        prompts = [prompt.tokens for prompt in encoded]
        writers = [self._think_writer(prompt) for prompt in encoded]
        streams = [
            TextStream(engine.tokenizer, prompt, stops, special=writer is not None)
            for prompt, writer in zip(prompts, writers, strict=True)
        ]
        texts = [""] * len(encoded)
        times: list[float] = []  # when each token of the batch came

        def emit(index: int, text: str, is_last: bool) -> None:
            text = writer.read(text, is_last) if (writer := writers[index]) else text
            texts[index] += text
            if text and on_text:
                on_text(text)

        def done(index: int, tokens: Tokens) -> bool:
            times.append(time.perf_counter())
            if tokens[-1] in engine.stop_tokens:
                return True
            if not writers[index] or self._chat.is_shown(tokens[-1]):
                emit(index, streams[index].push(tokens[-1]), is_last=False)
            return streams[index].stopped

        started = time.perf_counter()
        prefixes = self._prefixes if len(encoded) == 1 else None
        outputs = engine.generate(prompts, Decoding(most, done, request.sampling.to_transformers(), seed, prefixes))
        for index, stream in enumerate(streams):
            emit(index, stream.finish(), is_last=True)
        prefilled = times[len(encoded) - 1]
        later_tokens = len(times) - len(encoded)

        def reason(stream: TextStream, tokens: Tokens) -> str:
            if stream.stopped:
                return "stop_string"
            if tokens[-1] in engine.stop_tokens:
                return "stop_token"
            return "max_new_tokens" if most == request.max_new_tokens else "context"

        return [
            Generation(
                text,
                tokens,
                len(prompt),
                reason(stream, tokens),
                seed if request.temperature else None,
                prefilled - started,
                later_tokens / (times[-1] - prefilled) if later_tokens else None,
                engine.runtime,
            )
            for prompt, tokens, stream, text in zip(prompts, outputs, streams, texts, strict=True)
        ]

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._engine.tokenizer, self._engine.files, self._engine.stop_tokens)

    def _think_writer(self, prompt: _Encoded) -> ThinkWriter | None:
        """Returns a ThinkWriter if the model's own reasoning markers would be unreadable, or be left out."""
        if prompt.chat_text is None or not (thought := self._chat.replies.thought):
            return None
        if thought == THINK and THINK[1] not in self._chat.special.values():
            return None
        template = self._chat.replies.for_request(has_tools=False)
        return ThinkWriter(TemplateReader(template, prompt.chat_text, [])) if template else None

    def _encode(self, prompt: Prompt, request: GenerationOptions) -> _Encoded:
        is_chat = request.chat or not isinstance(prompt, str)
        request.require_chat_where_needed(is_chat)
        if not is_chat:
            return _Encoded(prompt_tokens(self._engine.tokenizer, str(prompt), True, self._context))
        conversation = self._conversation(prompt, request)
        written = self._chat.prompt(conversation, self._context)
        return _Encoded(written.tokens, None if conversation.goes_on else written.text)

    def _conversation(self, prompt: Prompt, request: GenerationOptions) -> Conversation:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not isinstance(messages, list | tuple) or not messages or not all(map(_is_message, messages)):
            raise InputError(
                "A prompt is a text, or a list of messages that have a role and content each. "
                "For several prompts, use generate_batch."
            )
        if not self.has_chat_template:
            way_out = "Leave out --chat." if isinstance(prompt, str) else "Give the prompt as text."
            raise InputError(f"{self._engine.label} has no chat template. {way_out}")
        if request.system is not None:
            messages = [{"role": "system", "content": request.system}, *messages]
        variables = self._chat.thinking_switch(request.thinking == "on") if request.thinking else {}
        if request.thinking == "on" and not variables:
            raise InputError(f"The chat template of {self._engine.label} has no switch for thinking. Leave it out.")
        return Conversation(messages, variables, goes_on=messages[-1]["role"] == "assistant")

    def _room(self, used: int, wanted: int) -> int:
        """Returns how many of the `wanted` new tokens fit in the context after `used` tokens of prompt."""
        if self._context is None:
            return wanted
        room = self._context - used + 1  # The last new token is never fed back.
        if room < wanted:
            notice(f"The context of {self._context} leaves room for {room} new tokens, not {wanted}.")
        return min(room, wanted)


def _checked(options: Mapping[str, Any]) -> GenerationOptions:
    require_keywords("generate", options, options_of(GenerationOptions))
    return GenerationOptions(**options)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)
