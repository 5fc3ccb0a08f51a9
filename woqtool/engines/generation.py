"""`Generator`, which writes text with a checkpoint or a GGUF."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from woqtool.base.calls import public, require_keywords
from woqtool.base.errors import InputError
from woqtool.base.option import as_tuple, options_of, select, take, with_keywords
from woqtool.base.progress import notice
from woqtool.engines.interface import Decoding
from woqtool.engines.kv_cache import PrefixCache
from woqtool.engines.readers import TemplateReader, ThinkWriter
from woqtool.engines.sampling import GenerationOptions, Sampling
from woqtool.engines.speculation.loading import load_with_speculator
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.engines.speculation.speculator import take_counts
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import DEFAULT_PATH
from woqtool.storage.opening import open_model_file
from woqtool.tokenization.chat_format import ChatFormat, Conversation
from woqtool.tokenization.interface import Tokens, prompt_tokens
from woqtool.tokenization.reply_formats import THINK
from woqtool.tokenization.text_stream import TextStream

KEPT_PREFIXES = 2  # Kept KV caches spare a conversation's next turn the prefill of its earlier turns.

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
    speculation: dict[str, int]  # the whole batch's guesses: how many were `drafted`, and how many `accepted`


@dataclass
class _Answer:
    """One prompt, and the text of its new tokens so far."""

    prompt: list[int]
    stream: TextStream
    writer: ThinkWriter | None
    on_text: Callable[[str], object] | None
    text: str = ""

    def add(self, text: str, is_last: bool) -> None:
        text = self.writer.read(text, is_last) if self.writer else text
        self.text += text
        if text and self.on_text:
            self.on_text(text)


class Generator:
    """A loaded checkpoint or GGUF. The keywords are `woq generate`'s options."""

    @public
    @with_keywords(select(RuntimeOptions), select(SpeculationOptions))
    def __init__(self, path: str | Path = DEFAULT_PATH, **options: Any) -> None:
        speculation = SpeculationOptions(**take(options, SpeculationOptions))
        chosen = RuntimeOptions(**options)
        file = open_model_file(path)
        self._engine, self._speculator = load_with_speculator(file, chosen, speculation)
        self._generation_config, self._chat_files = file.generation_config(), file.chat_files()
        self._forces_bos = file.forces_bos
        self._prefixes = PrefixCache(KEPT_PREFIXES)
        self._context = chosen.context or self._engine.max_context

    @property
    def context(self) -> int | None:
        return self._context

    @property
    def has_chat_template(self) -> bool:
        return bool(self._engine.tokenizer.chat_template)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The sampling settings of the model's generation config, as keywords for `generate`."""
        return asdict(Sampling.of_model(self._generation_config))

    @public
    def count_tokens(self, prompt: Prompt, **options: Any) -> int:
        """Returns the number of tokens in the prompt, as `generate` would encode it."""
        return len(self._encode(prompt, _checked(options))[0])

    @public
    def generate(self, prompt: Prompt, *, on_text: Callable[[str], object] | None = None, **options: Any) -> Generation:
        """Continues one prompt, and calls `on_text` with each new piece. Takes the keywords of `generate_batch`."""
        request = _checked(options)
        answer = self._begin(prompt, request, on_text)
        return self._generate([answer], self._room(answer, request.max_new_tokens), request)[0]

    @public
    def generate_batch(self, prompts: Sequence[Prompt], **options: Any) -> list[Generation]:
        """Continues each prompt, which is a text or a list of chat messages. Takes chat, system, max_new_tokens, stop,
        temperature, top_k, top_p, min_p, repetition_penalty, thinking and seed."""
        request = _checked(options)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        answers = [self._begin(prompt, request, None) for prompt in prompts]
        rooms = [self._room(answer, request.max_new_tokens) for answer in answers]
        results = {}
        for room in set(rooms):  # This makes one batch, unless some prompts nearly fill the context.
            batch = [answer for answer, own in zip(answers, rooms, strict=True) if own == room]
            results[room] = iter(self._generate(batch, room, request))
        return [next(results[room]) for room in rooms]

    def _generate(self, answers: list[_Answer], most: int, request: GenerationOptions) -> list[Generation]:
        engine = self._engine
        seed = secrets.randbelow(2**32) if request.seed is None else request.seed
        times: list[float] = []  # when each token of the batch came

        def done(index: int, tokens: Tokens) -> bool:
            times.append(time.perf_counter())
            answer, is_stop = answers[index], tokens[-1] in engine.stop_tokens
            if not is_stop and (not answer.writer or self._chat.is_shown(tokens[-1])):
                answer.add(answer.stream.push(tokens[-1]), is_last=False)
            return is_stop or answer.stream.stopped

        def finish(answer: _Answer, tokens: list[int]) -> Generation:
            answer.add(answer.stream.finish(), is_last=True)
            limit = "max_new_tokens" if most == request.max_new_tokens else "context"
            ending = "stop_token" if tokens[-1] in engine.stop_tokens else limit
            reason = "stop_string" if answer.stream.stopped else ending
            used_seed = seed if request.temperature else None
            facts = (wait, rate, engine.runtime, guesses)
            return Generation(answer.text, tokens, len(answer.prompt), reason, used_seed, *facts)

        started = time.perf_counter()
        prefixes = self._prefixes if len(answers) == 1 else None
        decoding = Decoding(most, done, request.sampling.to_transformers(), seed, prefixes, self._speculator)
        outputs = engine.generate([answer.prompt for answer in answers], decoding)
        guesses = take_counts(self._speculator)
        prefilled, *later = times[len(answers) - 1 :]
        wait, rate = prefilled - started, len(later) / (later[-1] - prefilled) if later else None
        return list(map(finish, answers, outputs))

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._engine.tokenizer, self._chat_files, self._engine.stop_tokens, self._forces_bos)

    def _begin(self, prompt: Prompt, request: GenerationOptions, on_text: Callable[[str], object] | None) -> _Answer:
        tokens, chat_text = self._encode(prompt, request)
        writer = None if chat_text is None else self._think_writer(chat_text)
        stream = TextStream(self._engine.tokenizer, tokens, as_tuple(request.stop or ()), special=writer is not None)
        return _Answer(tokens, stream, writer, on_text)

    def _think_writer(self, chat_text: str) -> ThinkWriter | None:
        """Returns a ThinkWriter if the model's reasoning markers aren't <think>, or are special tokens, which would be
        left out of the text."""
        thought = self._chat.replies.thought
        if not thought or (thought == THINK and THINK[1] not in self._chat.special.values()):
            return None
        template = self._chat.replies.for_request(has_tools=False)
        return ThinkWriter(TemplateReader(template, chat_text, [])) if template else None

    def _encode(self, prompt: Prompt, request: GenerationOptions) -> tuple[list[int], str | None]:
        """Returns the prompt's tokens, and its text if it is a chat that doesn't end in an answer to continue."""
        is_chat = request.chat or not isinstance(prompt, str)
        request.require_chat_where_needed(is_chat)
        if not is_chat:
            return prompt_tokens(self._engine.tokenizer, str(prompt), True, self.context), None
        conversation = self._conversation(prompt, request)
        written = self._chat.prompt(conversation, self.context)
        return written.tokens, None if conversation.goes_on else written.text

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

    def _room(self, answer: _Answer, wanted: int) -> int:
        if self.context is None:
            return wanted
        room = self.context - len(answer.prompt) + 1  # The last new token is never fed back.
        if room < wanted:
            notice(f"The context of {self.context} leaves room for {room} new tokens, not {wanted}.")
        return min(room, wanted)


def _checked(options: Mapping[str, Any]) -> GenerationOptions:
    require_keywords("generate", options, options_of(GenerationOptions))
    return GenerationOptions(**options)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)
