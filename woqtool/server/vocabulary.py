"""Single tokens as a reply names them, and as llguidance sees them."""

from functools import cached_property, lru_cache

import llguidance

from woqtool.engine.interface import Engine, backend_of
from woqtool.engine.text_stream import decode


class Vocabulary:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        tokenizer = engine.tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)  # a first token may lose its leading space
        self._start = len(tokenizer.decode(self._lead))
        self._backend = backend_of(tokenizer)
        self.bytes_of = lru_cache(engine.vocabulary)(self._bytes_of)

    def name(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def _bytes_of(self, token: int) -> bytes:
        text = decode(self._engine.tokenizer, [*self._lead, token])[self._start :]
        return self.guidance.decode_bytes([token]) if "\ufffd" in text and self.guidance else text.encode()

    @cached_property
    def guidance(self) -> llguidance.LLTokenizer | None:
        try:
            stops = sorted(self._engine.stop_tokens) or None
            size = max(self._engine.vocabulary, self._backend.get_vocab_size())
            return llguidance.LLTokenizer(self._backend.to_str(), n_vocab=size, eos_token=stops)
        except (AttributeError, ValueError):
            return None
