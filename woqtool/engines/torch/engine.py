"""The engine for any causal language model: transformers runs it, with woq's kernels in its linear layers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, Self

import torch
from transformers import GenerationConfig

from woqtool.base.overrides import overridden
from woqtool.base.progress import notice
from woqtool.base.text import human_bytes
from woqtool.engines.interface import Decoding, HostScoring
from woqtool.engines.sampling import is_plain, not_finite, sampling_defaults
from woqtool.engines.scheduler import generate
from woqtool.engines.torch.backend import TorchBackend
from woqtool.engines.torch.blocks import forward, head_input, logits_from
from woqtool.engines.torch.loading import fp32_bytes, load_checkpoint, load_float, use_threads
from woqtool.engines.torch.long_sequences import are_long, long_hidden
from woqtool.quant.grid import Floats
from woqtool.runtime.hardware import available_memory
from woqtool.runtime.options import Runtime
from woqtool.runtime.versions import versions
from woqtool.sources.assets import Assets
from woqtool.sources.source import SourceModel
from woqtool.sources.tensors import to_numpy
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.tokenization.interface import Tokenizer, Tokens, require_known, stop_tokens

# Above this size, a float model that only scores large batches is streamed from disk, which costs it little.
RESIDENT_REFERENCE_BYTES = 1_000_000_000


class TorchEngine(HostScoring):
    def __init__(self, model: Any, assets: Assets, runtime: dict[str, Any]) -> None:
        """`runtime` has the facts that differ from those of torch's own fp32 products on the CPU."""
        self.model = model
        self.label = assets.label
        self.max_context = assets.max_context
        engine = {"engine": "torch", "engine_version": versions("woqtool", "transformers", "torch"), "device": "cpu"}
        isa = f"torch-{torch.backends.cpu.get_cpu_capability().lower()}"
        self.runtime = engine | {"isa": isa, "compute": "fp32", "head_compute": "fp32"} | runtime
        self.assets, self.files = assets, assets.files
        self._generation_config = model.generation_config
        model.generation_config = GenerationConfig()  # Otherwise transformers would apply its settings and stop tokens.
        self._head = model.get_output_embeddings()
        self.vocabulary: int = self._head.weight.shape[0]

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint, runtime: Runtime) -> "TorchEngine":
        use_threads(runtime.threads)
        assets = Assets(checkpoint.files(), str(checkpoint.path))
        return cls(load_checkpoint(checkpoint, assets, runtime), assets, runtime.facts())

    @classmethod
    def of_float(cls, source: SourceModel, threads: int, batches_only: bool = False, streamed: bool = False) -> Self:
        """Loads a float model to run on torch's own fp32 products: a reference must not share our kernels' faults."""
        use_threads(threads)
        size = fp32_bytes(source.specs.values())
        fits = size < 0.7 * available_memory()
        if not fits:
            notice(
                f"{source.label} takes {human_bytes(size)} in fp32, which doesn't fit: it is read from disk as it runs."
            )
        model = load_float(source, streamed or not fits or (batches_only and size > RESIDENT_REFERENCE_BYTES))
        return cls(model, source.assets, {"threads": threads})

    @property
    def tokenizer(self) -> Tokenizer:
        return self.assets.tokenizer

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return stop_tokens(self._generation_config.eos_token_id, self.tokenizer)

    @torch.no_grad()
    def hidden(self, sequences: Sequence[Tokens], scored: Sequence[int]) -> Floats:
        if are_long(sequences):
            self._require_known(torch.tensor(max(map(max, sequences))))
            return long_hidden(self.model, sequences, scored)
        ids = torch.zeros(len(sequences), max(map(len, sequences)), dtype=torch.long)
        for row, sequence in zip(ids, sequences, strict=True):
            row[: len(sequence)] = torch.tensor(sequence)  # Causal attention never sees the padding on the right.
        self._require_known(ids)
        rows = zip(head_input(self.model, ids), sequences, scored, strict=True)
        return to_numpy(torch.cat([row[len(sequence) - count : len(sequence)] for row, sequence, count in rows]))

    @torch.no_grad()
    def logits(self, hidden: Floats) -> Floats:
        skipping: AbstractContextManager[None] = nullcontext()
        if len(self._decoder_output) == 1:  # `logits_from` always runs the same token, so the decoder need not run.
            skipping = overridden(self.model.get_decoder(), "forward", lambda *_, **__: self._decoder_output[0])
        with skipping:
            return to_numpy(logits_from(self.model, torch.tensor(hidden)[None]))

    def generate(self, prompts: Sequence[Tokens], decoding: Decoding) -> list[list[int]]:
        config = self._generation_config.to_diff_dict()
        if is_plain(decoding.sampling):
            return generate(TorchBackend(self, as_one_batch=True), prompts, decoding, config)
        return self._search(prompts, decoding, sampling_defaults(config) | dict(decoding.sampling))

    def generation_inputs(self, prompts: Sequence[Tokens]) -> dict[str, Any]:
        """Returns the prompts, padded on the left, as keywords for transformers' `generate`."""
        width = max(map(len, prompts))
        pad = (self.assets.has_tokenizer and self.tokenizer.eos_token_id) or 0
        ids = torch.tensor([[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts])
        self._require_known(ids)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return {"input_ids": ids, "attention_mask": mask, "pad_token_id": pad}

    def _search(self, prompts: Sequence[Tokens], decoding: Decoding, settings: dict[str, Any]) -> list[list[int]]:
        """Runs transformers' own loop, for lm-eval tasks that ask for more than `Sampling` has, such as beam search."""
        width = max(map(len, prompts))

        def finished(so_far: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            beams = len(so_far) // len(prompts)  # A prompt's beams are neighbours, and change places at every step.
            rows = enumerate(so_far[:, width:].tolist())
            return torch.tensor([decoding.done(row // beams, new) for row, new in rows])

        def unpadded(place: int, new: list[int]) -> list[int]:
            return next((new[:count] for count in range(1, len(new)) if decoding.done(place, new[:count])), new)

        def require_finite(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            if logits.isnan().any():
                raise not_finite()
            return logits

        with torch.random.fork_rng(devices=[]):  # The caller's own random numbers stay as they are.
            torch.default_generator.manual_seed(decoding.seed)
            out = self.model.generate(
                **self.generation_inputs(prompts),
                max_new_tokens=decoding.max_new_tokens,
                logits_processor=[require_finite],
                stopping_criteria=[finished],
                **settings,
            )
        return [unpadded(place, new) for place, new in enumerate(out[:, width:].tolist())]

    def _require_known(self, ids: torch.Tensor) -> None:
        require_known(int(ids.max()), self.model.get_input_embeddings().weight.shape[0], self.label)

    @cached_property
    def _decoder_output(self) -> list[Any]:
        """The output of each call of the decoder on one token. It is empty if the decoder contains the head."""
        outputs: list[Any] = []
        decoder = self.model.get_decoder()
        if all(module is not self._head for module in decoder.modules()):
            with decoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
                forward(self.model, torch.zeros(1, 1, dtype=torch.long))
        return outputs
