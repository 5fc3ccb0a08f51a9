"""The torch engine as a back end of the scheduler."""

from collections import abc
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.generation.utils import ALL_CACHE_NAMES

from woqtool.engines.scheduler import Backend, Segment, Sequence
from woqtool.families.rope import ORIGINAL
from woqtool.sources.tensors import to_numpy
from woqtool.tokenization.interface import Tokens

if TYPE_CHECKING:
    from woqtool.engines.torch.engine import TorchEngine


class PaddedBatch:
    """Sequences that are padded on the left and share one cache, of whichever kind the model uses.

    transformers prepares each step's inputs as its own `generate` would, so any model that can generate runs here. No
    row can join or leave: the row of a sequence that has ended is fed padding.
    """

    def __init__(self, engine: "TorchEngine", prompts: abc.Sequence[Tokens], shares_model: bool) -> None:
        inputs = engine.generation_inputs(prompts)
        self._model, self._ids, self._padding = engine.model, inputs["input_ids"], inputs["pad_token_id"]
        self._arguments = self._model.generate(**inputs, max_new_tokens=1, custom_generate=_prepared_arguments)
        self._shares_model = shares_model  # whether other batches run between the steps of this one
        self._is_prefill = True
        self.unread: dict[int, int] = {}  # the token that each row is fed next

    @torch.no_grad()
    def run(self, at_every_position: bool) -> NDArray[np.float32]:
        """Returns each row's last logits. Most models run their head only there, unless `at_every_position`."""
        model, arguments = self._model, self._arguments
        if not self._is_prefill:
            column = [[self.unread.pop(row, self._padding)] for row in range(len(self._ids))]
            self._ids = torch.cat([self._ids, torch.tensor(column)], dim=1)
        count = 1 if arguments["use_cache"] and not self._is_prefill else None  # None means all of the tokens.
        inputs = model.prepare_inputs_for_generation(
            self._ids, next_sequence_length=count, is_first_iteration=self._is_prefill, **arguments
        )
        if at_every_position:
            inputs.pop("logits_to_keep", None)
        outputs = model(**inputs, return_dict=True)
        self._arguments = model._update_model_kwargs_for_generation(outputs, arguments)
        self._is_prefill = False
        if self._shares_model and outputs.keys().isdisjoint(ALL_CACHE_NAMES):
            # The model keeps its state in its modules, where other batches overwrite it. So each step reads all tokens.
            self._arguments |= {"cache": None, "use_cache": False}
        return to_numpy(outputs.logits[:, -1].to(torch.float32, copy=True))


def _prepared_arguments(
    model: Any, input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **arguments: Any
) -> dict[str, Any]:
    """Stands in for transformers' decoding loop, and returns the cache, mask and positions that it would start with."""
    return arguments


class TorchBackend(Backend):
    """Runs a transformers model. A prompt must come in one step, since not every cache can take it in pieces.

    torch's rounding depends on a batch's shape. So each sequence runs alone, unless `as_one_batch`, which reads the
    weights once for all sequences. These must then all start in the same step.
    """

    def __init__(self, engine: "TorchEngine", as_one_batch: bool = False) -> None:
        self._engine, self._as_one_batch = engine, as_one_batch
        rope = getattr(engine.model.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope" and not as_one_batch:  # A padded batch is left to transformers.
            self.short_context = rope[ORIGINAL]

    def cache_bytes(self, capacity: int) -> int:
        return 4 * self._engine.assets.kv_values * capacity

    def forward(self, segments: list[Segment]) -> NDArray[np.float32]:
        reached: list[torch.Tensor] = []

        def keep_input(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            reached.append(inputs[0][0])
            return inputs[0][:, -1:]  # The other positions' logits would be wasted.

        with self._engine.model.get_output_embeddings().register_forward_pre_hook(keep_input):
            for segment in segments:
                self._run([segment], at_every_position=True)
        return to_numpy(torch.cat([rows[-wanted:] for rows, (_, _, wanted) in zip(reached, segments, strict=True)]))

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> list[list[int]]:
        batches = [segments] if self._as_one_batch else [[segment] for segment in segments]
        logits = (row for batch in batches for row in self._run(batch))
        tokens = [sequence.choose(row) for sequence, row in zip(sequences, logits, strict=True)]
        for (cache, _, _), token in zip(segments, tokens, strict=True):
            cache.batch.unread[cache.row] = token  # As in transformers, even a sequence's last token is fed back.
        return [[token] for token in tokens]

    def _run(self, segments: list[Segment], at_every_position: bool = False) -> list[NDArray[np.float32]]:
        """Feeds segments that belong to one batch, or that start one, and returns the last logits of each."""
        caches, fed, _ = zip(*segments, strict=True)
        batch = caches[0].batch or PaddedBatch(self._engine, fed, shares_model=not self._as_one_batch)
        for row, (cache, tokens) in enumerate(zip(caches, fed, strict=True)):
            if cache.batch is None:
                cache.batch, cache.row = batch, row
            else:
                (batch.unread[cache.row],) = tokens
            cache.length += len(tokens)
        logits = batch.run(at_every_position)
        return [logits[cache.row] for cache in caches]
