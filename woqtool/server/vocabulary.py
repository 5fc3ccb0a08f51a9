"""Single tokens as a reply names them, and which of them a JSON Schema allows next."""

import json
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from woqtool.engine.interface import Engine
from woqtool.errors import first_line
from woqtool.server.errors import ApiError, unsupported
from woqtool.server.settings import MAX_SCHEMA_CHARACTERS

# With free white space, a small model can write line breaks for ever.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        tokenizer: Any = engine.tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)  # a first token may lose its leading space
        self._start = len(tokenizer.decode(self._lead))
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None) or getattr(tokenizer, "backend", None)
        added: dict[int, Any] = getattr(self._backend, "get_added_tokens_decoder", dict)()
        self.special: dict[int, str] = {token: entry.content for token, entry in added.items() if entry.special}
        self.bytes_of = lru_cache(engine.vocabulary)(self._bytes_of)

    def name(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def constraint(self, schema: dict[str, Any], param: str) -> "Constraint":
        text = json.dumps(schema)
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise ApiError(f"The schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters.", param)
        if self._guidance is None:
            raise unsupported(param, "llguidance can't read this model's tokenizer, so output can't be constrained.")
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=JSON_STYLE)
        except ValueError as error:
            raise ApiError(f"The schema can't be read: {first_line(error)}.", param) from error
        matcher = llguidance.LLMatcher(self._guidance, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ApiError(f"The schema can't be enforced: {first_line(ValueError(matcher.get_error()))}.", param)
        return Constraint(matcher)

    def _bytes_of(self, token: int) -> bytes:
        text = self._engine.tokenizer.decode([*self._lead, token])[self._start :]
        return self._guidance.decode_bytes([token]) if "\ufffd" in text and self._guidance else text.encode()

    @cached_property
    def _guidance(self) -> llguidance.LLTokenizer | None:
        try:
            stops = sorted(self._engine.stop_tokens) or None
            size = max(self._engine.vocabulary, self._backend.get_vocab_size())
            return llguidance.LLTokenizer(self._backend.to_str(), n_vocab=size, eos_token=stops)
        except (AttributeError, ValueError):
            return None


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def apply(self, logits: NDArray[np.float32]) -> None:
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self._matcher.is_error():
            raise ApiError("The schema is too complex to enforce. Simplify it.", "response_format")
        logits[allowed[: len(logits)] == 0] = -np.inf

    def accept(self, token: int) -> bool:
        """Returns whether the value is complete."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped() and not self._matcher.is_error()
