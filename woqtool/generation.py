"""Writing text with a checkpoint, on either engine."""

import re
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from woqtool.checkpoint.reader import DEFAULT_PATH, Checkpoint
from woqtool.engine.interface import Tokenizer, Tokens
from woqtool.engine.runtime import RuntimeOptions
from woqtool.engine.sampling import Sampling
from woqtool.errors import InputError, first_line, require_count
from woqtool.models.engines import load_checkpoint_engine
from woqtool.progress import notice

MAX_PROMPT_CHARACTERS = 10_000_000
DEFAULT_NEW_TOKENS = 128


@dataclass(frozen=True)
class Generation:
    text: str
    token_ids: list[int]  # the new ones, with the stop token if there was one
    prompt_tokens: int
    stop_reason: str  # "stop_token", "max_new_tokens" or "context"
    seed: int | None  # None when greedy
    seconds_to_first_token: float
    tokens_per_s: float | None  # after the first, over the whole batch
    runtime: dict[str, Any]


class TextStream:
    """Turns tokens into text that ends at whole characters.

    A token's leading space can depend on what came before, so the last piece is decoded again with the next. That
    piece must start at a character too: one stray byte spoils a whole run of them in some tokenizers.
    """

    def __init__(self, tokenizer: Tokenizer, before: Tokens) -> None:
        self._tokenizer = tokenizer
        tails = (list(before[-count:]) for count in range(4, 12))
        self._known = next((tail for tail in tails if "\ufffd" not in self._decode(tail)), [])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        return "" if self._decode(self._known + self._pending).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        text = self._decode(self._known + self._pending)[len(self._decode(self._known)) :]
        self._known = self._pending if self._decode(self._pending) else self._known + self._pending
        self._pending = []
        return text

    def _decode(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)


class Generator:
    """A loaded checkpoint. The keywords are `woq generate`'s options."""

    def __init__(
        self,
        path: str | Path = DEFAULT_PATH,
        *,
        compute: str = "auto",
        isa: str | None = None,
        threads: int | None = None,
        engine: str = "auto",
        device: str = "cpu",
        context: int | None = None,
    ) -> None:
        self._engine = load_checkpoint_engine(
            Checkpoint(path), RuntimeOptions(compute, isa, threads, engine, device, context)
        )
        self._context = context or self._engine.max_context

    @property
    def has_chat_template(self) -> bool:
        return bool(self._engine.tokenizer.chat_template)

    def generate(self, prompt: str, *, on_text: Callable[[str], object] | None = None, **options: Any) -> Generation:
        """`on_text` gets the text as it comes. The other keywords are those of `generate_batch`."""
        request = Request(**options)
        tokens = self._encode(prompt, request)
        return self._generate([tokens], self._room(len(tokens), request.max_new_tokens), on_text, request)[0]

    def generate_batch(self, prompts: Sequence[str], **options: Any) -> list[Generation]:
        """Takes chat, system, max_new_tokens, temperature, top_k, top_p and seed."""
        request = Request(**options)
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
        self, encoded: list[list[int]], most: int, on_text: Callable[[str], object] | None, request: "Request"
    ) -> list[Generation]:
        engine = self._engine
        seed = secrets.randbelow(2**32) if request.seed is None else request.seed
        stream, times = TextStream(engine.tokenizer, encoded[0]), []

        def done(tokens: Tokens) -> bool:
            times.append(time.perf_counter())
            stopped = tokens[-1] in engine.stop_tokens
            if on_text and not stopped and (text := stream.push(tokens[-1])):
                on_text(text)
            return stopped

        started = time.perf_counter()
        outputs = engine.generate(encoded, most, done, request.sampling().to_transformers(), seed)
        if on_text and (text := stream.flush().rstrip("\ufffd")):
            on_text(text)
        first, later = times[len(encoded) - 1], len(times) - len(encoded)
        ran_out = "max_new_tokens" if most == request.max_new_tokens else "context"
        return [
            Generation(
                self._text(prompt, tokens),
                tokens,
                len(prompt),
                "stop_token" if tokens[-1] in engine.stop_tokens else ran_out,
                seed if request.temperature else None,
                first - started,
                later / (times[-1] - first) if later else None,
                engine.runtime,
            )
            for prompt, tokens in zip(encoded, outputs, strict=True)
        ]

    def _text(self, prompt: Tokens, tokens: Tokens) -> str:
        """Without the part of a character that the last token may have begun."""
        stream = TextStream(self._engine.tokenizer, prompt)
        text = "".join(stream.push(token) for token in tokens if token not in self._engine.stop_tokens)
        return text + stream.flush().rstrip("\ufffd")

    def _encode(self, prompt: str, request: "Request") -> list[int]:
        tokenizer = self._engine.tokenizer
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise InputError(f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
        if re.search("[\ud800-\udfff]", prompt + (request.system or "")):
            raise InputError("The prompt is not valid UTF-8. Save it as UTF-8.")
        if request.chat:
            if not tokenizer.chat_template:
                raise InputError(f"{self._engine.label} has no chat template. Leave out --chat.")
            messages = [{"role": "system", "content": request.system}] * (request.system is not None)
            try:
                prompt = tokenizer.apply_chat_template(
                    [*messages, {"role": "user", "content": prompt}],
                    tokenize=False,
                    add_generation_prompt=True,
                    continue_final_message=False,
                )
            except Exception as error:
                raise InputError(f"The chat template refuses this conversation: {first_line(error)}.") from error
        tokens = tokenizer.encode(prompt, add_special_tokens=not request.chat)
        if not tokens:
            raise InputError("The prompt is empty, and this model has no token to start from. Give some text.")
        return tokens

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


@dataclass(frozen=True)
class Request:
    chat: bool = False
    system: str | None = None
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require_count("--max-new-tokens", self.max_new_tokens, most=2**23)
        require_count("--seed", self.seed, least=0, most=2**63 - 1)
        self.sampling()
        if self.system is not None and not self.chat:
            raise InputError("--system is part of a chat. Add --chat.")

    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_k, self.top_p)
