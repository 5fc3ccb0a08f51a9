"""The options of `woq serve`, and its fixed limits."""

from dataclasses import dataclass

from woqtool.base.errors import InputError
from woqtool.base.option import SIZE, check_options, option, text, whole

DEFAULT_CONTEXT = 8192  # An answer without max_tokens reserves KV cache for the whole context.
KV_MEMORY_SHARE = 0.5  # the share of the memory that is free once the model is loaded

MAX_BODY_BYTES = 8_000_000
BODY_SECONDS = 30  # the time for a body to arrive, and for a client to read more of its reply
MAX_KEYS = 2048  # in one JSON object, of which logit_bias is the largest
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 1_000_000  # in one reply
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_SCHEMA_CHARACTERS = 200_000


@dataclass(frozen=True)
class ServerSettings:
    host: str = option("127.0.0.1", text("ADDRESS"), "Where to listen. 0.0.0.0 opens it to other machines.")
    port: int = option(8000, whole(0, 65535), "0 takes any free one.")
    served_name: str | None = option(None, text("NAME"), "The model's name in requests. By default, its source's.")
    api_key: str | None = option(None, text("KEY"), "Require this bearer token. Also WOQ_API_KEY, which ps can't show.")
    max_sequences: int = option(16, whole(most=256), "How many are written at once.")
    max_queue: int = option(256, whole(0, 65536), "How many more may wait. Beyond that the answer is 429.")
    kv_memory: int | None = option(None, SIZE, "For KV caches. By default, half of the free memory.")

    def __post_init__(self) -> None:
        check_options(self)
        for flag, value in (("--host", self.host), ("--served-name", self.served_name), ("--api-key", self.api_key)):
            if value is not None and not value.strip():
                raise InputError(f"{flag} is empty. Give it a value, or leave it out.")
