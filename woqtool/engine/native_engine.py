"""The engine that runs the whole forward pass in C++."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from woqtool import _native
from woqtool.checkpoint import format as fmt
from woqtool.checkpoint.reader import Checkpoint
from woqtool.engine.assembly import Assembly
from woqtool.engine.blueprint import Blueprint
from woqtool.engine.hardware import require_memory
from woqtool.engine.interface import Tokenizer, Tokens, require_known, score_logits, stop_tokens
from woqtool.engine.runtime import Runtime
from woqtool.engine.sampling import Sampling, sampling_defaults
from woqtool.engine.tokenizer import EmbeddedTokenizer
from woqtool.errors import DamagedFileError, first_line
from woqtool.progress import progress

Request = tuple[_native.KvCache, Tokens, int]  # a cache, its new tokens, and how many of the last give outputs

CHECKED_CACHE_BYTES = 100_000_000  # asking the system about its memory costs more than a smaller cache does


class NativeEngine:
    def __init__(self, checkpoint: Checkpoint, blueprint: Blueprint, runtime: Runtime) -> None:
        self.label = str(checkpoint.path)
        self.max_context: int | None = blueprint.context
        self.runtime: dict[str, Any] = {"engine": "native"} | runtime.facts()
        self._checkpoint = checkpoint
        self.tokenizer: Tokenizer = EmbeddedTokenizer(checkpoint)
        self._generation_config = checkpoint.json_file(fmt.FILES + "generation_config.json")
        self._stops = (self._generation_config or checkpoint.json_file(fmt.RESOLVED + "config.json")).get(
            "eos_token_id"
        )
        try:
            with progress(f"Loading {self.label}", checkpoint.file_bytes) as advance:
                self.decoder = self._load(blueprint, runtime, advance)
        except (TypeError, ValueError, KeyError) as error:
            raise DamagedFileError(
                f"{self.label} doesn't fit its own config: {first_line(error)}. Quantize the model again."
            ) from error
        self.vocabulary, self._hidden_width = self.decoder.head_shape

    def _load(self, blueprint: Blueprint, runtime: Runtime, advance: Callable[[float], None]) -> Any:
        checkpoint, way_out = self._checkpoint, "Close other programs, or quantize to fewer bits."
        require_memory(checkpoint.file_bytes, f"Loading {self.label}", way_out)
        model = Assembly(checkpoint, blueprint, runtime, advance).model()
        return _native.Decoder(model, runtime.isa, runtime.executor(), runtime.kv_cache)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return stop_tokens(self._stops, self.tokenizer)

    def hidden(self, sequences: Sequence[Tokens], scored: Sequence[int]) -> NDArray[np.float32]:
        """Sequences that are alike up to their first scored position compute that much once."""
        self._prepare(sequences, [len(sequence) for sequence in sequences])
        sharing = defaultdict(list)
        for index, (sequence, count) in enumerate(zip(sequences, scored, strict=True)):
            sharing[tuple(sequence[: len(sequence) - count + 1])].append(index)
        pieces: list[list[NDArray[np.float32]]] = [[] for _ in sequences]

        starts: list[Request] = []
        for context, members in sharing.items():
            tokens, wanted = (sequences[members[0]], scored[members[0]]) if len(members) == 1 else (context, 1)
            starts.append((self.decoder.new_cache(len(tokens)), tokens, wanted))
        endings: dict[int, Request] = {}
        for members, (cache, tokens, _), rows in zip(sharing.values(), starts, self._split(starts), strict=True):
            for index in members:
                pieces[index].append(rows)
                if rest := sequences[index][len(tokens) :]:
                    endings[index] = (self.decoder.new_cache(len(sequences[index]), cache), rest, len(rest))
        for index, rows in zip(endings, self._split(list(endings.values())), strict=True):
            pieces[index].append(rows)
        return np.concatenate([rows for sequence in pieces for rows in sequence])

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        out = np.empty((len(hidden), self.vocabulary), np.float32)
        self.decoder.logits(hidden, out)
        return out

    def score(
        self, hidden: NDArray[np.float32], rows: NDArray[np.intp], tokens: NDArray[np.intp]
    ) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        return score_logits(self.logits(hidden), rows, tokens)

    def generate(
        self,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        done: Callable[[int, Tokens], bool],
        sampling: Mapping[str, Any],
        seed: int,
    ) -> list[list[int]]:
        return self._generate(prompts, max_new_tokens, done, sampling, seed, 0)

    def _generate(
        self,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        done: Callable[[int, Tokens], bool],
        sampling: Mapping[str, Any],
        seed: int,
        first: int,
    ) -> list[list[int]]:
        """`first` is the first prompt's place in the whole batch, which its random numbers depend on."""
        sampler = Sampling.from_transformers(sampling, sampling_defaults(self._generation_config))
        capacities = [len(prompt) + max_new_tokens - 1 for prompt in prompts]
        self._prepare(prompts, capacities)
        randoms = [np.random.default_rng([seed, first + index]) for index in range(len(prompts))]
        seen = [set(prompt) for prompt in prompts]
        outputs: list[list[int]] = [[] for _ in prompts]
        active: dict[int, Request] = {
            index: (self.decoder.new_cache(capacities[index]), prompt, 1) for index, prompt in enumerate(prompts)
        }

        def choose(row: int, logits: NDArray[np.float32]) -> int:
            return sampler.choose(logits, seen[indices[row]], randoms[indices[row]])

        while indices := list(active):
            for index, token in zip(indices, self._next_tokens(list(active.values()), sampler, choose), strict=True):
                seen[index].add(token)
                outputs[index].append(token)
                if done(first + index, outputs[index]) or len(outputs[index]) == max_new_tokens:
                    del active[index]
                else:
                    active[index] = (active[index][0], [token], 1)
        return outputs

    def _next_tokens(
        self, requests: list[Request], sampler: Sampling, choose: Callable[[int, NDArray[np.float32]], int]
    ) -> list[int]:
        return [choose(row, logits) for row, logits in enumerate(self.logits(self.forward(requests)))]

    def forward(self, requests: Sequence[Request]) -> NDArray[np.float32]:
        """One batch, without padding."""
        hidden = np.empty((sum(wanted for _, _, wanted in requests), self._hidden_width), np.float32)
        self.decoder.forward(requests, hidden)
        return hidden

    def _split(self, requests: list[Request]) -> list[NDArray[np.float32]]:
        return np.split(self.forward(requests), np.cumsum([wanted for _, _, wanted in requests], dtype=int))[:-1]

    def _prepare(self, sequences: Sequence[Tokens], capacities: Sequence[int]) -> None:
        require_known(max(map(max, sequences)), self.vocabulary, self.label)
        self._require_caches(capacities)

    def _require_caches(self, capacities: Sequence[int]) -> None:
        needed = sum(map(self.decoder.cache_bytes, capacities))
        if needed > CHECKED_CACHE_BYTES:
            require_memory(needed, f"The KV cache for {sum(capacities):,} tokens", "Ask for fewer, or lower --context.")
