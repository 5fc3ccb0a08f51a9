"""The model's tokens, as a reply names them and as llguidance sees them."""

from functools import cached_property, lru_cache

import llguidance

from woqtool.engines.interface import Engine
from woqtool.tokenization.interface import Tokenizer, added_tokens, backend_of
from woqtool.tokenization.text_stream import decode


class Vocabulary:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        tokenizer = engine.tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)  # A text's first token may lose its space.
        self._start = len(tokenizer.decode(self._lead))
        self._backend = backend_of(tokenizer)
        self.bytes_of = lru_cache(engine.vocabulary)(self._bytes_of)

    def name(self, token: int) -> str:
        """Returns the token's text. A token that holds part of a character is written as bytes, as OpenAI does."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def _bytes_of(self, token: int) -> bytes:
        text = decode(self._engine.tokenizer, [*self._lead, token])[self._start :]
        return self.guidance.decode_bytes([token]) if "\ufffd" in text and self.guidance else text.encode()

    @cached_property
    def guidance(self) -> llguidance.LLTokenizer | None:
        """llguidance's tokenizer, or None if llguidance can't read the model's."""
        try:
            stops = sorted(self._engine.stop_tokens) or None
            size = max(self._engine.vocabulary, self._backend.get_vocab_size())
            read = llguidance.LLTokenizer(self._backend.to_str(), n_vocab=size, eos_token=stops, slices=[])
        except (AttributeError, ValueError):
            return None
        wrapped = llguidance.TokenizerWrapper(_TextTokenizer(self._engine.tokenizer, read))
        return llguidance.LLTokenizer(wrapped, eos_token=stops)


class _TextTokenizer:
    """Corrects llguidance's reading of a tokenizer. llguidance has wrong bytes for an added token with accents, and
    encodes a schema's text as a special token if the text spells one."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, read: llguidance.LLTokenizer) -> None:
        self._read, self.eos_token_id = read, read.eos_token
        backend, ids = backend_of(tokenizer), range(read.vocab_size)
        self.tokens = [read.decode_bytes([token]) if backend.id_to_token(token) else b"" for token in ids]
        self.special_token_ids = [token for token in ids if read.is_special_token(token)]
        for token, entry in added_tokens(tokenizer).items():
            if not entry.content.isascii() and decode(tokenizer, [token]) == entry.content:
                self.tokens[token] = entry.content.encode()

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._read.tokenize_bytes(text)
        is_text = not any(map(self._read.is_special_token, tokens))
        is_exact = b"".join(self.tokens[token] for token in tokens) == text
        return tokens if is_text and is_exact else self._read.greedy_tokenize(text.decode())
