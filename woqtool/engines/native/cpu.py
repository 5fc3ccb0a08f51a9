"""The engine that runs the whole forward pass in C++."""

import math
from collections import Counter, abc
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.base.errors import DamagedFileError, first_line
from woqtool.base.progress import progress
from woqtool.engines.interface import Decoding, HostScoring
from woqtool.engines.kv_cache import KvCache
from woqtool.engines.native.loader import Loader
from woqtool.engines.scheduler import UNLIMITED, Backend, Limits, Scheduler, Segment, Sequence, generate
from woqtool.families.config_keys import language_model
from woqtool.families.specs import AttentionSpec, DecoderConfig
from woqtool.runtime.hardware import require_memory
from woqtool.runtime.options import Runtime
from woqtool.runtime.versions import versions
from woqtool.storage.checkpoint import format as fmt
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.tokenization.interface import Tokens, require_known, stop_tokens

CHECKED_CACHE_BYTES = 100_000_000  # For a smaller KV cache, checking the free memory costs more than allocating it.
SPARE_POSITIONS = 256  # A new KV cache has this much spare room, or half of what it needs if that is more.


class NativeEngine(Backend, HostScoring):
    keeps_prefixes = True

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, runtime: Runtime) -> None:
        self.label = str(checkpoint.path)
        self.max_context: int | None = config.context
        self.runtime: dict[str, Any] = {"engine": "native", "engine_version": versions("woqtool")} | runtime.facts()
        self.runtime["kv_dtype"] = runtime.kv_cache
        self._checkpoint = checkpoint
        self._is_recurrent = any(not isinstance(layer.mixer, AttentionSpec) for layer in config.layers)
        self.can_rewind = all(isinstance(x.mixer, AttentionSpec) and not x.mixer.window for x in config.layers)
        self.short_context = min((table.original for table in config.ropes if table.long_frequencies), default=math.inf)
        self.tokenizer = checkpoint.tokenizer()
        self.files = self.tokenizer.files
        self._generation_config = checkpoint.json_file(fmt.FILES + "generation_config.json")
        resolved = checkpoint.json_file(fmt.RESOLVED + "config.json")
        self._stops = (self._generation_config or {**language_model(resolved), **resolved}).get("eos_token_id")
        try:
            with progress(f"Loading {self.label}", checkpoint.file_bytes) as advance:
                self.decoder = self._load(config, runtime, advance)
        except (TypeError, ValueError, KeyError) as error:
            raise DamagedFileError(
                f"{self.label} doesn't fit its own config: {first_line(error)}. Quantize the model again."
            ) from error
        self.vocabulary, self._hidden_width = self.decoder.head_shape

    def _load(self, config: DecoderConfig, runtime: Runtime, advance: Callable[[float], None]) -> Any:
        way_out = "Close other programs, or quantize to fewer bits."
        require_memory(self._checkpoint.file_bytes, f"Loading {self.label}", way_out)
        model = Loader(self._checkpoint, config, runtime, advance).model()
        return _native.Decoder(model, runtime.isa, runtime.team(), runtime.kv_cache)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return stop_tokens(self._stops, self.tokenizer)

    def hidden(self, sequences: abc.Sequence[Tokens], scored: abc.Sequence[int]) -> NDArray[np.float32]:
        """Sequences that are equal up to their first scored position compute that prefix once.

        A leader computes each prefix in a first step. The other sequences go on from its KV cache in a second.
        """
        require_known(max(map(max, sequences)), self.vocabulary, self.label)
        self._make_room([len(tokens) for tokens in sequences])
        scheduler = Scheduler(self)
        starts = [
            (tuple(tokens[: len(tokens) - count + 1]), self.is_long(len(tokens)))
            for tokens, count in zip(sequences, scored, strict=True)
        ]
        sharers = Counter(starts)
        leaders: dict[object, Sequence] = {}  # by start
        runs: dict[int, Sequence] = {}  # by index in `sequences`
        for index, start in enumerate(starts):
            if start in leaders:
                continue
            if self._is_recurrent and sharers[start] > 1:  # A state can't be rewound, so it stops at the prefix.
                leaders[start] = scheduler.add(Sequence(list(start[0])))
            else:
                leaders[start] = runs[index] = scheduler.add(Sequence(list(sequences[index]), scored[index]))
        scheduler.step()
        for index, start in enumerate(starts):
            if index not in runs and scored[index] > 1:
                runs[index] = scheduler.add(Sequence(list(sequences[index]), scored[index] - 1, like=leaders[start]))
        scheduler.step()
        pieces = []
        for index, start in enumerate(starts):
            if runs.get(index) is not leaders[start]:
                pieces.append(leaders[start].hidden[:1])
            if index in runs:
                pieces.append(runs[index].hidden)
        return np.concatenate(pieces)

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        out = np.empty((len(hidden), self.vocabulary), np.float32)
        self.decoder.logits(hidden, out)
        return out

    def generate(self, prompts: abc.Sequence[Tokens], decoding: Decoding) -> list[list[int]]:
        require_known(max(map(max, prompts)), self.vocabulary, self.label)
        limits = self._make_room([len(prompt) + decoding.max_new_tokens - 1 for prompt in prompts])
        return generate(self, prompts, decoding, self._generation_config, limits)

    def new_cache(self, needed: int, longest: int, start: KvCache | None) -> KvCache:
        return self.decoder.new_cache(min(longest, needed + max(SPARE_POSITIONS, needed // 2)), start)

    def cache_bytes(self, capacity: int) -> int:
        return self.decoder.cache_bytes(capacity)

    def forward(self, segments: list[Segment]) -> NDArray[np.float32]:
        """Runs all the segments as one batch, without padding."""
        hidden = np.empty((sum(wanted for _, _, wanted in segments), self._hidden_width), np.float32)
        self.decoder.forward(segments, hidden)
        return hidden

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[int]:
        hidden = self.forward(segments)
        if not sequences:
            return []
        return [sequence.choose(logits) for sequence, logits in zip(sequences, self.logits(hidden), strict=True)]

    def _make_room(self, capacities: abc.Sequence[int]) -> Limits:
        """Returns the limits under which KV caches of these capacities fit. Raises MachineError if they can't."""
        needed = sum(map(self.cache_bytes, capacities))
        if needed > CHECKED_CACHE_BYTES:
            require_memory(needed, f"The KV cache for {sum(capacities):,} tokens", "Ask for fewer, or lower --context.")
        return UNLIMITED
