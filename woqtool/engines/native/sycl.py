"""The native engine with every layer on a SYCL device."""

from collections import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from woqtool.base.errors import InputError, MachineError
from woqtool.base.progress import progress
from woqtool.base.text import human_bytes
from woqtool.engines.interface import Indices
from woqtool.engines.native.cpu import NativeEngine
from woqtool.engines.native.loader import Loader
from woqtool.engines.native.sycl_memory import HEAD_ROWS, plan_memory
from woqtool.engines.native.weights import Weights
from woqtool.engines.sampling import not_finite
from woqtool.engines.scheduler import Limits, Segment, Sequence
from woqtool.engines.speculation.speculator import Speculator
from woqtool.families.specs import LinearSpec
from woqtool.quant.grid import Floats
from woqtool.quant.weight import QuantizedWeight
from woqtool.runtime import device_matrix, sycl
from woqtool.runtime.options import Runtime
from woqtool.tokenization.interface import Tokens, require_known

DEFAULT_CONTEXT = 2048


@dataclass
class DeviceLoader(Loader):
    advance: Callable[[float], None]  # is told how many weights have been uploaded

    def _linear(self, linears: abc.Sequence[LinearSpec], compute: str) -> Any:
        device, uploaded = sycl.open_device(self._runtime.device), []
        # Fusing layers that need padding would allocate other sizes than were planned.
        weights: list[Any] = list(self._weights.matrices(linears, device_matrix.LANES))
        outputs = [weight.n if isinstance(weight, QuantizedWeight) else len(weight) for weight in weights]
        for weight, bias in zip(weights, self._biases(linears, outputs), strict=True):
            if isinstance(weight, QuantizedWeight):
                uploaded += device_matrix.upload_packed(device, weight, bias)
            else:
                uploaded += device_matrix.upload_dense(device, weight, bias)
        self.advance(sum(spec.outputs * spec.k for spec in linears))
        return sycl.library().Linear(device.handle, uploaded, compute)

    def _make_norm(self, weight: Floats, bias: Floats, epsilon: float, centred: bool) -> Any:
        handle = sycl.open_device(self._runtime.device).handle
        return sycl.library().Norm(handle, np.stack([weight, bias]), epsilon, centred)


class DeviceEngine(NativeEngine):
    """The KV caches of a batch share one allocation of `planned_context` positions. A batch that needs more runs in
    parts. For a single sequence that needs more, a larger allocation replaces it."""

    keeps_prefixes = False  # Kept prefixes would take up the planned context.

    def __init__(self, weights: Weights, runtime: Runtime, context: int | None) -> None:
        self.device = sycl.open_device(runtime.device)
        self.planned_context = context or 0
        self._narrow_cache = runtime.kv_cache == "fp16"
        self._depth = len(weights.config.layers)
        super().__init__(weights, runtime)

    def _load(self, runtime: Runtime) -> Any:
        weights, config = self._weights, self._weights.config
        self.plan = plan_memory(config, weights.packed, weights.floats, runtime)
        if not self.planned_context:  # The default has room for a batch, in at most half of the spare memory.
            spare = (self.device.free_bytes - self.plan.total(0)) // (2 * self.plan.position_bytes)
            self.planned_context = max(1, min(config.context, DEFAULT_CONTEXT, spare))
        self._require_room(self.planned_context, 0)
        weights.prepare()
        with progress(f"Loading {self.label}", sum(x.outputs * x.k for x in config.parts(LinearSpec))) as advance:
            model = DeviceLoader(sycl.library(), weights, runtime, {}, advance).model()
        decoder = sycl.library().Decoder(model, self.device.handle, runtime.kv_cache)
        decoder.plan_context(self.planned_context)
        return decoder

    def cache_bytes(self, capacity: int) -> int:
        return capacity * self.plan.position_bytes

    def hidden(self, sequences: abc.Sequence[Tokens], scored: abc.Sequence[int]) -> Floats:
        longest = max(map(len, sequences))
        self._make_room([longest])
        size = min(HEAD_ROWS, self.planned_context // longest)
        batches = [slice(start, start + size) for start in range(0, len(sequences), size)]
        return np.concatenate([NativeEngine.hidden(self, sequences[batch], scored[batch]) for batch in batches])

    def forward(self, segments: list[Segment]) -> Floats:
        hidden = super().forward(segments)
        if self._narrow_cache and np.isnan(hidden).any():
            raise self._not_a_number()
        return hidden

    def score(self, hidden: Floats, rows: Indices, tokens: Indices) -> tuple[Floats, Indices]:
        require_known(int(tokens.max()), self.vocabulary, self.label)
        log_probabilities, best = np.empty(len(rows), np.float32), np.empty(len(rows), np.int32)
        self.decoder.score(hidden[rows], tokens.astype(np.int32), log_probabilities, best)
        return log_probabilities, best.astype(np.intp)

    def new_cache(self, needed: int, longest: int, start: Any) -> Any:
        """Returns a KV cache of the full size, since growing it would leave gaps in the planned context."""
        return self.decoder.new_cache(longest, start)

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[Iterable[int]]:
        if len(sequences) < len(segments) or not all(sequence.takes_likeliest for sequence in sequences):
            return super().next_tokens(segments, sequences)
        best = np.empty(len(segments), np.int32)
        self.decoder.choose(segments, best)
        if best.min() < 0:
            raise self._not_a_number() if self._narrow_cache else not_finite()
        return [[token] for token in best.tolist()]

    def _not_a_number(self) -> InputError:
        return InputError(
            f"The output of {self.label} is NaN. Its keys or values may be too large for the device's fp16 cache: "
            "use --compute fp32. If it stays so, find the layer with `woq diagnose`."
        )

    def _make_room(self, capacities: abc.Sequence[int], speculator: Speculator | None = None) -> Limits:
        if (longest := max(capacities)) > self.planned_context:
            self._require_room(longest, self.plan.total(self.planned_context))
            self.planned_context = 0  # The old allocation is freed even if the new one fails.
            self.decoder.plan_context(longest)
            self.planned_context = longest
        # A sequence that joined a running batch would find the planned context fragmented.
        return Limits(HEAD_ROWS, self.cache_bytes(self.planned_context), is_continuous=False)

    def _require_room(self, context: int, held: int) -> None:
        """Raises MachineError unless the model fits with this context. `held` bytes of that are already allocated."""
        purpose = f"{self.label} with a context of {context:,}"
        self.device.require_room(
            self.plan.total(context) - held, purpose, "Lower --context, or quantize to fewer bits."
        )
        if (keys := context * self.plan.position_bytes // (2 * self._depth)) > self.device.largest_allocation:
            raise MachineError(
                f"{purpose} needs {human_bytes(keys)} in one piece, and {self.device.name} allocates at most "
                f"{human_bytes(self.device.largest_allocation)}. Lower --context."
            )
