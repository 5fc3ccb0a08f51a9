"""The torch engine as a scheduler's back end."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from woqtool.engines.kv_cache import KvCache
from woqtool.engines.scheduler import Segment, Sequence
from woqtool.engines.torch.engine import TorchEngine
from woqtool.families.rope import ORIGINAL
from woqtool.sources.tensors import to_numpy

STATE_KEYS = ("past_key_values", "cache_params", "state")  # under which a model hands out its cache, and takes it back


@dataclass
class ModelState:
    capacity: int
    is_long: bool = False
    tokens: list[int] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return len(self.tokens)

    def can_truncate(self, length: int) -> bool:
        return length == 0

    def truncate(self, length: int) -> None:
        self.tokens, self.arguments = [], {}


class TorchBackend:
    """torch's bits depend on a batch's shape. So each sequence runs alone, and its prompt must come in one step."""

    can_rewind = False

    def __init__(self, engine: TorchEngine) -> None:
        self._model, self._kv_values = engine.model, engine.assets.kv_values
        rope = getattr(self._model.config.get_text_config(), "rope_parameters", None) or {}
        self._short_limit = rope[ORIGINAL] if rope.get("rope_type") == "longrope" else math.inf

    def is_long(self, length: int) -> bool:
        return length > self._short_limit

    def cache_bytes(self, capacity: int) -> int:
        return 4 * self._kv_values * capacity

    def new_cache(self, needed: int, longest: int, start: KvCache | None) -> KvCache:
        return ModelState(longest)

    def forward(self, segments: list[Segment]) -> NDArray[np.float32]:
        return np.concatenate([self._run(segment)[0] for segment in segments])

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[int]:
        return [sequence.choose(self._run(segment)[1]) for segment, sequence in zip(segments, sequences, strict=True)]

    @torch.no_grad()
    def _run(self, segment: Segment) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The head's input at the wanted positions, and the last one's logits."""
        state, tokens, wanted = segment
        assert isinstance(state, ModelState)
        state.tokens += tokens
        reached: list[torch.Tensor] = []

        def keep_last(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            reached.append(inputs[0][0, -wanted:])
            return inputs[0][:, -1:]

        ids = torch.tensor([tokens if state.arguments else state.tokens])  # a model without a cache reads all again
        with self._model.get_output_embeddings().register_forward_pre_hook(keep_last):
            out = self._model(input_ids=ids, use_cache=True, **state.arguments)
        state.arguments = {key: out[key] for key in STATE_KEYS if key in out}
        return to_numpy(reached[0]), to_numpy(out.logits[0, -1].float())
