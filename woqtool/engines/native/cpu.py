"""The native engine on the CPU, which is also the base of the SYCL one."""

import math
from collections import abc, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from woqtool import _native
from woqtool.base.errors import DamagedFileError, first_line
from woqtool.engines.interface import Decoding, HostScoring
from woqtool.engines.native.loader import Loader
from woqtool.engines.native.packing import load_panels
from woqtool.engines.native.weights import Weights
from woqtool.engines.scheduler import (
    UNLIMITED,
    Backend,
    Limits,
    Segment,
    Sequence,
    by_segment,
    generate,
    reserved_bytes,
)
from woqtool.engines.speculation.speculator import Speculator
from woqtool.families.specs import AttentionSpec
from woqtool.quant.grid import Floats
from woqtool.runtime.hardware import require_memory
from woqtool.runtime.options import Runtime
from woqtool.runtime.versions import versions
from woqtool.tokenization.interface import Tokens, require_known

CHECKED_CACHE_BYTES = 100_000_000  # For a smaller KV cache, checking the free memory costs more than allocating it.
SPARE_POSITIONS = 256  # A new KV cache has this much spare room, or half of what it needs if that is more.


class NativeEngine(Backend, HostScoring):
    keeps_prefixes = True

    def __init__(self, weights: Weights, runtime: Runtime, caches_panels: bool = False) -> None:
        config, self.label = weights.config, weights.file.label
        self.max_context: int | None = config.context
        self.runtime: dict[str, Any] = {"engine": "native", "engine_version": versions("woqtool")} | runtime.facts()
        self.runtime["kv_dtype"] = runtime.kv_cache
        self._weights, self._caches_panels = weights, caches_panels
        self.can_rewind = all(isinstance(x.mixer, AttentionSpec) and not x.mixer.window for x in config.layers)
        self.speculates = runtime.device == "cpu"
        self.short_context = min((table.original for table in config.ropes if table.long_frequencies), default=math.inf)
        self.tokenizer = weights.tokenizer
        self._generation_config = weights.file.generation_config()
        try:
            self.decoder = self._load(runtime)
        except (TypeError, ValueError, KeyError) as error:
            raise DamagedFileError(
                f"{self.label} doesn't fit its own config: {first_line(error)}. Quantize the model again."
            ) from error
        self.vocabulary, self._hidden_width = self.decoder.head_shape
        self.guess_bytes = self.decoder.guess_bytes if self.speculates else 0

    def _load(self, runtime: Runtime) -> Any:
        way_out = "Close other programs, or quantize to fewer bits."
        require_memory(self._weights.file.file_bytes, f"Loading {self.label}", way_out)
        panels = load_panels(self._weights, runtime, self._caches_panels)
        model = Loader(_native, self._weights, runtime, panels).model()
        return _native.Decoder(model, runtime.isa, runtime.team(), runtime.kv_cache)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return self._weights.stop_tokens()

    def hidden(self, sequences: abc.Sequence[Tokens], scored: abc.Sequence[int]) -> Floats:
        """Sequences that are equal up to their first scored position compute that prefix once, in a first pass, and go
        on from copies of its KV cache in a second. Any other sequence is read whole in the first."""
        require_known(max(map(max, sequences)), self.vocabulary, self.label)
        lengths = [len(tokens) for tokens in sequences]
        self._make_room(lengths)
        groups = defaultdict(list)
        for index, (tokens, count) in enumerate(zip(sequences, scored, strict=True)):
            groups[tuple(tokens[: len(tokens) - count + 1]), self.is_long(len(tokens))].append(index)
        first: list[Segment] = []
        for (prefix, is_long), (leader, *others) in groups.items():
            cache = self.new_cache(lengths[leader], lengths[leader], None)
            cache.is_long = is_long
            first.append((cache, prefix, 1) if others else (cache, list(sequences[leader]), scored[leader]))
        pieces: list[list[Floats]] = [[] for _ in sequences]
        second: dict[int, Segment] = {}
        for group, (cache, fed, _), rows in zip(groups.values(), first, self.forward_apart(first), strict=True):
            for index in group:
                pieces[index].append(rows)
                if rest := list(sequences[index][len(fed) :]):
                    own = cache if index == group[0] else self.new_cache(lengths[index], lengths[index], cache)
                    second[index] = own, rest, len(rest)
        for index, rows in zip(second, self.forward_apart(list(second.values())), strict=True):
            pieces[index].append(rows)
        return np.concatenate([rows for own in pieces for rows in own])

    def logits(self, hidden: Floats) -> Floats:
        out = np.empty((len(hidden), self.vocabulary), np.float32)
        self.decoder.logits(hidden, out)
        return out

    def generate(self, prompts: abc.Sequence[Tokens], decoding: Decoding) -> list[list[int]]:
        require_known(max(map(max, prompts)), self.vocabulary, self.label)
        capacities = [len(prompt) + decoding.max_new_tokens - 1 for prompt in prompts]
        limits = self._make_room(capacities, decoding.speculator)
        return generate(self, prompts, decoding, self._generation_config, limits)

    def new_cache(self, needed: int, longest: int, start: Any) -> Any:
        return self.decoder.new_cache(min(longest, needed + max(SPARE_POSITIONS, needed // 2)), start)

    def cache_bytes(self, capacity: int) -> int:
        return self.decoder.cache_bytes(capacity)

    def forward(self, segments: list[Segment]) -> Floats:
        """Runs all the segments as one batch, without padding."""
        hidden = np.empty((sum(wanted for _, _, wanted in segments), self._hidden_width), np.float32)
        self.decoder.forward(segments, hidden)
        return hidden

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[Iterable[int]]:
        hidden = self.forward(segments)
        logits = filter(len, by_segment(self.logits(hidden), segments)) if sequences else []
        return [map(sequence.choose, rows) for sequence, rows in zip(sequences, logits, strict=True)]

    def _make_room(self, capacities: abc.Sequence[int], speculator: Speculator | None = None) -> Limits:
        """Returns the limits under which KV caches of these capacities fit. Raises MachineError if they can't."""
        needed = sum(reserved_bytes(self, speculator, capacity) for capacity in capacities)
        if needed > CHECKED_CACHE_BYTES:
            require_memory(needed, f"The KV cache for {sum(capacities):,} tokens", "Ask for fewer, or lower --context.")
        return UNLIMITED
