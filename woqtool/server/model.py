"""The model that is served, with its limits and its Prometheus metrics."""

from contextlib import suppress
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from woqtool.base.cache import Cache, UnusableCache
from woqtool.base.errors import InputError
from woqtool.base.progress import notice
from woqtool.base.text import human_bytes
from woqtool.engines.llama_cpp.engine import LlamaCppEngine
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.native.sycl import DeviceEngine
from woqtool.engines.readers import TemplateReader
from woqtool.engines.sampling import Sampling
from woqtool.engines.scheduler import Backend, Limits, reserved_bytes
from woqtool.engines.speculation.loading import load_with_speculator
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.runtime.hardware import available_memory, require_memory
from woqtool.runtime.options import RuntimeOptions
from woqtool.server.errors import ApiError
from woqtool.server.settings import DEFAULT_CONTEXT, KV_MEMORY_SHARE, ServerSettings
from woqtool.server.vocabulary import Vocabulary
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.reader import GgufFile
from woqtool.tokenization.chat_format import ChatFormat

STEP_TOKENS = 256  # Prompts are read in chunks this long, so that the sequences that are decoding don't stall.
SECONDS = (0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("woq_requests", "Completions, by HTTP status.", ["status"], registry=registry)
        self.prompt_tokens = Counter("woq_prompt_tokens", "Tokens of prompts.", registry=registry)
        self.cached_tokens = Counter("woq_cached_tokens", "Those of them that a kept prefix had.", registry=registry)
        self.generated_tokens = Counter("woq_generated_tokens", "Tokens written.", registry=registry)
        self.guesses = {
            outcome: Counter(f"woq_guesses_{outcome}", f"Guessed tokens that were {outcome}.", registry=registry)
            for outcome in ("drafted", "accepted")
        }
        self.running = Gauge("woq_sequences_running", "Sequences in the batch.", registry=registry)
        self.waiting = Gauge("woq_sequences_waiting", "Sequences in the queue.", registry=registry)
        self.kv_bytes = Gauge("woq_kv_cache_bytes", "Reserved for sequences, or kept as prefixes.", registry=registry)
        self.first_token = Histogram(
            "woq_time_to_first_token_seconds", "With the time in the queue.", buckets=SECONDS, registry=registry
        )


def _verified_digest(file: Checkpoint | GgufFile) -> str:
    """Reads the whole file, unless the cache knows it in this state."""

    def read() -> str:
        file.verify()
        return file.digest

    with suppress(OSError, UnusableCache):
        return Cache(file.require_unchanged).value(["digest", file.state()], read)
    return read()


class ServedModel:
    def __init__(
        self,
        file: Checkpoint | GgufFile,
        settings: ServerSettings,
        options: RuntimeOptions,
        speculation: SpeculationOptions,
    ) -> None:
        engine, self.speculator = load_with_speculator(file, options, speculation)
        self.engine = engine
        self.vocabulary = Vocabulary(engine)
        self.metrics = Metrics()
        self.digest = _verified_digest(file)
        self.names = [settings.served_name] if settings.served_name else file.names

        own = Sampling.of_model(config := file.generation_config())
        asks_for_greedy = isinstance(file, GgufFile) and config.get("temperature") == 0
        self.sampling = own if own.temperature or asks_for_greedy else replace(own, temperature=1.0)  # OpenAI's default
        self.chat = ChatFormat(engine.tokenizer, file.chat_files(), engine.stop_tokens, file.forces_bos)
        if template := self.chat.replies.for_request(has_tools=True):
            TemplateReader(template, "", [])  # This imports the parser and checks the template, before any request.

        self.context = options.context or min(engine.max_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        self.backend: Backend
        if isinstance(engine, DeviceEngine):
            notice("On a SYCL device, requests take turns and no prefix is kept.")
            self.backend, self.context = engine, engine.planned_context
            self.limits = Limits(1, engine.cache_bytes(self.context), STEP_TOKENS)
        elif isinstance(engine, NativeEngine):
            self.backend = engine
            self.limits = Limits(settings.max_sequences, self._kv_memory(settings.kv_memory), STEP_TOKENS)
        elif isinstance(engine, LlamaCppEngine):
            notice("On llama.cpp, requests take turns, and a prompt's own log-probabilities can't be had.")
            self.backend, self.limits = engine, Limits(sequences=1, kv_bytes=0)
        else:
            from woqtool.engines.torch.backend import TorchBackend
            from woqtool.engines.torch.engine import TorchEngine

            assert isinstance(engine, TorchEngine)
            self.backend = TorchBackend(engine)
            self.limits = Limits(settings.max_sequences, self._kv_memory(settings.kv_memory))

    @property
    def scores_prompts(self) -> bool:
        return not isinstance(self.engine, LlamaCppEngine)

    def require_name(self, name: str) -> None:
        if name not in self.names:
            raise ApiError(f"This server has only the model {self.names[0]}.", "model", 404, "model_not_found")

    def _kv_memory(self, asked: int | None) -> int:
        """Returns the bytes allowed for KV caches. Raises InputError if one sequence's full context would not fit."""
        one = reserved_bytes(self.backend, self.speculator, self.context)
        if asked:
            require_memory(asked, "--kv-memory", "Lower it.")
        limit = asked or int(KV_MEMORY_SHARE * available_memory())
        if one > limit:
            raise InputError(
                f"A context of {self.context:,} tokens takes {human_bytes(one)} of KV cache, and the limit is "
                f"{human_bytes(limit)}. Lower --context, raise --kv-memory, or use --kv-dtype int8."
            )
        return limit
