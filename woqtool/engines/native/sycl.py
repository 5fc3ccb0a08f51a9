"""The native engine with every layer on a SYCL device."""

from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool.base.errors import InputError, MachineError
from woqtool.base.text import human_bytes
from woqtool.engines.interface import Decoding
from woqtool.engines.kv_cache import KvCache
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.native.loader import Loader, Part
from woqtool.engines.native.sycl_memory import HEAD_ROWS, plan_memory
from woqtool.engines.sampling import not_finite
from woqtool.engines.scheduler import Segment, Sequence
from woqtool.families.specs import DecoderConfig
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import device_matrix, sycl
from woqtool.runtime.options import Runtime
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.tokenization.interface import Tokens, require_known

DEFAULT_CONTEXT = 2048


class DeviceLoader(Loader):
    def _backend(self) -> Any:
        return sycl.library()

    def _fusible(self, name: str) -> bool:
        return self._checkpoint.layers[name].n % device_matrix.LANES == 0  # else the plan would count other padding

    def _make_linear(self, parts: Iterator[Part], compute: str) -> Any:
        device, uploaded = sycl.open_device(self._runtime.device), []
        for weight, bias in parts:
            if isinstance(weight, QuantizedWeight):
                uploaded += device_matrix.upload_packed(device, weight, bias)
            else:
                uploaded += device_matrix.upload_dense(device, weight, bias)
        return sycl.library().Linear(device.handle, uploaded, compute)

    def _make_norm(self, weight: NDArray[np.float32], bias: NDArray[np.float32], epsilon: float, centred: bool) -> Any:
        handle = sycl.open_device(self._runtime.device).handle
        return sycl.library().Norm(handle, np.stack([weight, bias]), epsilon, centred)


class DeviceEngine(NativeEngine):
    """All sequences of a batch share one planned context. A batch that needs more runs in parts, and a single sequence
    that needs more has the context planned again."""

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, runtime: Runtime, context: int | None) -> None:
        self.device = sycl.open_device(runtime.device)
        self._context = context or 0
        self._narrow_cache = runtime.kv_cache == "fp16"
        self._depth = len(config.layers)
        super().__init__(checkpoint, config, runtime)

    def _load(self, config: DecoderConfig, runtime: Runtime, advance: Callable[[float], None]) -> Any:
        checkpoint = self._checkpoint
        self.plan = plan_memory(config, checkpoint.layers, checkpoint.used_floats, runtime)
        if not self._context:  # room for a batch, if there is that
            spare = (self.device.free_bytes - self.plan.total(0)) // (2 * self.plan.position_bytes)
            self._context = max(1, min(config.context, DEFAULT_CONTEXT, spare))
        self._require_room(self._context, 0)
        model = DeviceLoader(checkpoint, config, runtime, advance).model()
        decoder = sycl.library().Decoder(model, self.device.handle, runtime.kv_cache)
        decoder.plan_context(self._context)
        return decoder

    @property
    def planned_context(self) -> int:
        return self._context

    def cache_bytes(self, capacity: int) -> int:
        return capacity * self.plan.position_bytes

    def hidden(self, sequences: abc.Sequence[Tokens], scored: abc.Sequence[int]) -> NDArray[np.float32]:
        # One that shares its start with another begins as a copy of that one's cache, which may be the longer.
        batches = self._batches([max(map(len, sequences))] * len(sequences))
        return np.concatenate([NativeEngine.hidden(self, sequences[some], scored[some]) for some in batches])

    def forward(self, segments: list[Segment]) -> NDArray[np.float32]:
        hidden = super().forward(segments)
        if self._narrow_cache and np.isnan(hidden).any():
            raise self._not_a_number()
        return hidden

    def score(
        self, hidden: NDArray[np.float32], rows: NDArray[np.intp], tokens: NDArray[np.intp]
    ) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        require_known(int(tokens.max()), self.vocabulary, self.label)
        log_probabilities, best = np.empty(len(rows), np.float32), np.empty(len(rows), np.int32)
        self.decoder.score(hidden[rows], tokens.astype(np.int32), log_probabilities, best)
        return log_probabilities, best.astype(np.intp)

    def generate(self, prompts: abc.Sequence[Tokens], decoding: Decoding, first_place: int = 0) -> list[list[int]]:
        decoding = replace(decoding, prefixes=None)  # they would take the planned context
        batches = self._batches([len(prompt) + decoding.max_new_tokens - 1 for prompt in prompts])
        parts = (NativeEngine.generate(self, prompts[some], decoding, first_place + some.start) for some in batches)
        return [tokens for part in parts for tokens in part]

    def new_cache(self, needed: int, longest: int, start: KvCache | None) -> KvCache:
        """At its full size at once: growing would leave gaps in the planned context."""
        return self.decoder.new_cache(longest, start)

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[int]:
        if len(sequences) < len(segments) or not all(sequence.takes_likeliest for sequence in sequences):
            return super().next_tokens(segments, sequences)
        best = np.empty(len(segments), np.int32)
        self.decoder.choose(segments, best)
        if best.min() < 0:
            raise self._not_a_number() if self._narrow_cache else not_finite()
        return best.tolist()

    def _not_a_number(self) -> InputError:
        return InputError(
            f"The output of {self.label} is NaN. Its keys or values may be too large for the device's fp16 cache: "
            "use --compute fp32. If it stays so, find the layer with `woq diagnose`."
        )

    def _require_caches(self, capacities: abc.Sequence[int]) -> None:
        """`_batches` has made room."""

    def _batches(self, lengths: abc.Sequence[int]) -> Iterator[slice]:
        if (longest := max(lengths)) > self._context:
            self._require_room(longest, self.plan.total(self._context))
            self._context = 0  # the old caches are gone, even if the new ones can't be had
            self.decoder.plan_context(longest)
            self._context = longest
        start, used = 0, 0
        for index, length in enumerate(lengths):
            if index > start and (used + length > self._context or index - start == HEAD_ROWS):
                yield slice(start, index)
                start, used = index, 0
            used += length
        yield slice(start, len(lengths))

    def _require_room(self, context: int, held: int) -> None:
        purpose = f"{self.label} with a context of {context:,}"
        self.device.require_room(
            self.plan.total(context) - held, purpose, "Lower --context, or quantize to fewer bits."
        )
        if (keys := context * self.plan.position_bytes // (2 * self._depth)) > self.device.largest_allocation:
            raise MachineError(
                f"{purpose} needs {human_bytes(keys)} in one piece, and {self.device.name} allocates at most "
                f"{human_bytes(self.device.largest_allocation)}. Lower --context."
            )
