"""The generation loop: runs any number of sequences through a back end in steps, and decides which of them may run."""

import math
import sys
import time
from collections import abc, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from woqtool.engines.interface import Decoding
from woqtool.engines.kv_cache import Prefix, PrefixCache, Sharing
from woqtool.engines.sampling import Sampling, sampling_defaults
from woqtool.engines.speculation.speculator import Guesser, Speculator
from woqtool.quant.grid import Floats
from woqtool.tokenization.interface import Tokens

# The most tokens with which a chat template opens an answer. The next turn's prompt may write these differently.
OPENING_TOKENS = 16

Segment = tuple[Any, Tokens, int]  # a KV cache, the tokens to add to it, and how many of the last tokens give outputs


def by_segment(rows: Floats, segments: Iterable[Segment]) -> list[Floats]:
    """Splits a step's outputs into those of each segment."""
    return np.split(rows, np.cumsum([wanted for _, _, wanted in segments])[:-1])


@dataclass(eq=False)
class Sequence:
    """A prompt and its new tokens. After its prefill, it gains at least one token in each step."""

    tokens: list[int]
    sampling: Sampling
    random: Any = None
    max_new_tokens: int = 0
    done: Callable[[Tokens], bool] = lambda _: False  # Given the new tokens, it says whether to stop early.
    scores_prompt: bool = False  # whether to call `on_prompt`
    sharing: Sharing = field(default_factory=Sharing)
    new_tokens: list[int] = field(default_factory=list)
    cache: Any = None  # the back end's KV cache for a prefix of `tokens`, once it has one
    reused: int = 0  # the number of positions that were copied from another sequence's KV cache
    guesser: Guesser = field(default_factory=Guesser)

    @property
    def cached(self) -> int:
        return self.cache.length if self.cache else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached

    @property
    def is_decoding(self) -> bool:
        return bool(self.new_tokens) and self.pending == 1

    @property
    def longest(self) -> int:
        """Returns the most positions that the KV cache can come to hold. The last new token is never fed back."""
        return len(self.tokens) + max(self.max_new_tokens - len(self.new_tokens) - 1, 0)

    @property
    def takes_likeliest(self) -> bool:
        """Whether a back end may take the argmax of the logits instead of calling `choose`."""
        return not self.sampling.temperature and self.sampling.repetition_penalty == 1

    def on_admitted(self) -> None:
        """The scheduler calls this when the sequence starts to run."""

    def on_prompt(self, hidden: Floats) -> None:
        """Receives the head's input at each position of the prompt but the last, in order."""

    def choose(self, logits: Floats) -> int:
        return self.sampling.choose(logits, self.tokens, self.random)

    def append(self, token: int) -> bool:
        """Adds a new token, and returns whether the sequence ends with it."""
        self.tokens.append(token)
        self.new_tokens.append(token)
        return self.done(self.new_tokens) or len(self.new_tokens) >= self.max_new_tokens


@dataclass
class ExternalCache:
    """Stands for a KV cache that another library holds, and that can be neither copied nor truncated."""

    capacity: int
    length: int = 0
    is_long: bool = False  # whether the keys were rotated with LongRoPE's long factors
    batch: Any = None  # the back end's batch that holds the real cache, if there is one
    row: int = 0  # the sequence's row in that batch


class Backend:
    """A model as the scheduler runs it. The defaults suit a model whose KV caches are inside another library."""

    vocabulary: int
    keeps_prefixes = False  # whether KV caches may be kept for later sequences to copy
    can_rewind = False  # whether a KV cache can always be truncated
    # Whether guesses can be checked: a row's logits are the same bits in any batch, and a step's rows can be undone.
    speculates = False
    guess_bytes = 0  # what a KV cache holds for each guess until the next step, beside `cache_bytes`
    short_context: float = math.inf  # the longest sequence that uses LongRoPE's short factors

    def is_long(self, length: int) -> bool:
        """Whether a sequence of this length uses LongRoPE's long factors."""
        return length > self.short_context

    def cache_bytes(self, capacity: int) -> int:
        return 0

    def new_cache(self, needed: int, longest: int, start: Any) -> Any:
        """Returns a copy of `start`, or an empty KV cache, with room for between `needed` and `longest` positions."""
        return ExternalCache(longest)

    def forward(self, segments: list[Segment]) -> Floats:
        """Feeds the segments, and returns the head's input at each position that gives outputs."""
        raise NotImplementedError

    def forward_apart(self, segments: list[Segment]) -> list[Floats]:
        """Returns the rows of `forward`, split by segment."""
        return by_segment(self.forward(segments), segments) if segments else []

    def logits(self, hidden: Floats) -> Floats:
        raise NotImplementedError

    def next_tokens(self, segments: list[Segment], sequences: list[Sequence]) -> abc.Sequence[Iterable[int]]:
        """Feeds the segments, and returns the token that follows each output, for each of `sequences`: those whose
        segments give outputs. Where there are several, a token is only chosen once the one before has been appended."""
        raise NotImplementedError


@dataclass(frozen=True)
class Limits:
    sequences: int = sys.maxsize  # the most that run at once
    kv_bytes: int = sys.maxsize  # for the KV caches of running sequences and kept prefixes together
    step_tokens: int = sys.maxsize  # the most tokens in one step, so that a long prefill doesn't stall decoding
    is_continuous: bool = True  # whether a sequence may join a running batch, or must wait until all of it has ended


UNLIMITED = Limits()


def reserved_bytes(backend: Backend, speculator: Speculator | None, capacity: int) -> int:
    """Returns the memory for one sequence: its KV cache, and what speculation adds to that."""
    return backend.cache_bytes(capacity) + (speculator.cache_bytes(backend, capacity) if speculator else 0)


class Scheduler:
    """Only one thread may use a scheduler, except that any thread may add to `waiting`."""

    def __init__(
        self,
        backend: Backend,
        limits: Limits = UNLIMITED,
        prefixes: PrefixCache | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """Sequences start from `prefixes` and leave their KV caches there, if the back end keeps prefixes."""
        self._backend, self._limits = backend, limits
        self._prefixes = prefixes if backend.keeps_prefixes else None
        self._speculator = speculator if backend.speculates else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def kv_bytes(self) -> int:
        """Returns the memory that is reserved for running sequences or held by kept prefixes."""
        kept = self._prefixes.prefixes if self._prefixes else []
        return sum(map(self._held, kept)) + sum(map(self._reserved, self.running))

    def add(self, sequence: Sequence) -> Sequence:
        self.waiting.append(sequence)
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """Does nothing if the sequence has already ended."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running:
            self._finish(sequence)

    def abort(self) -> list[Sequence]:
        """Drops every KV cache, which a failed step may have damaged. Returns the sequences that were running."""
        aborted, self.running = self.running, []
        for sequence in aborted:
            sequence.cache, sequence.guesser = None, Guesser()
        if self._prefixes:
            self._prefixes.prefixes.clear()
        return aborted

    def step(self) -> None:
        """Admits what fits, then feeds each running sequence tokens that its KV cache lacks."""
        self._admit()
        self._restart_outgrown()
        ends = self._plan()
        self._score_prompts(ends)
        self._decode(ends)
        self._evict_prefixes()

    def _admit(self) -> None:
        """Starts waiting sequences in order, but only while the step has room for more prefill. One that starts later
        may find its prefix in a KV cache."""
        limits = self._limits
        if not self.waiting or (self.running and not limits.is_continuous):
            return
        room = limits.kv_bytes - sum(map(self._reserved, self.running))
        unread = sum(sequence.pending for sequence in self.running if not sequence.new_tokens)
        while self.waiting and len(self.running) < limits.sequences and unread < limits.step_tokens:
            if self.running and self._reserved(self.waiting[0]) > room:
                return
            self.running.append(sequence := self.waiting.popleft())
            self._reuse_prefix(sequence, room)
            self._evict_prefixes()
            sequence.on_admitted()
            room -= self._reserved(sequence)
            unread += sequence.pending

    def _reserved(self, sequence: Sequence) -> int:
        """Returns the most bytes that the KV cache can come to take. A copy of a longer cache exceeds `longest`."""
        capacity = max(sequence.longest, sequence.cache.capacity if sequence.cache else 0)
        return reserved_bytes(self._backend, self._speculator, capacity)

    def _held(self, prefix: Prefix) -> int:
        draft_cache, speculator = prefix.draft_cache, self._speculator
        for_draft = speculator.draft_bytes(draft_cache.capacity) if draft_cache and speculator else 0
        return self._backend.cache_bytes(prefix.cache.capacity) + for_draft

    def _reuse_prefix(self, sequence: Sequence, room: int) -> None:
        """Starts the sequence from a copy of the KV cache that spares the most work, if that fits in `room` bytes."""
        if not self._prefixes or sequence.scores_prompt:
            return
        is_long = self._backend.is_long(len(sequence.tokens))

        def reusable(prefix: Prefix) -> int:
            return prefix.reusable(sequence.tokens, len(sequence.tokens) - 1, is_long, sequence.sharing)

        busy = (Prefix(x.tokens, x.cache, x.sharing, x.guesser.draft_cache) for x in self.running if x.cache)
        prefix = self._prefixes.nearest(reusable, busy)
        if prefix and reserved_bytes(self._backend, self._speculator, prefix.cache.length) <= room:
            needed = max(len(sequence.tokens), prefix.cache.length)
            sequence.cache = self._backend.new_cache(needed, max(needed, sequence.longest), prefix.cache)
            sequence.reused = reusable(prefix)
            sequence.cache.truncate(sequence.reused)
            if self._speculator and prefix.draft_cache:
                self._speculator.resume(sequence, prefix.draft_cache)

    def _restart_outgrown(self) -> None:
        """Drops the KV cache of a sequence that outgrows LongRoPE's short context, to refill it with long factors."""
        for sequence in self.running:
            if sequence.cache and sequence.cache.is_long != self._backend.is_long(len(sequence.tokens)):
                sequence.cache, sequence.scores_prompt = None, False

    def _plan(self) -> dict[Sequence, int]:
        """Returns the position up to which this step reads each sequence. Every sequence that is decoding gets its
        token. Prompts take the rest of `step_tokens` in order, and always have at least half of it."""
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        ends = {sequence: len(sequence.tokens) for sequence in decoding}
        budget = max(self._limits.step_tokens - len(ends), self._limits.step_tokens // 2)
        for sequence in self.running:
            if sequence not in ends and budget > 0:
                pause = self._pause(sequence)
                goal = pause if pause > sequence.cached else len(sequence.tokens)
                ends[sequence] = min(goal, sequence.cached + budget)
                budget -= ends[sequence] - sequence.cached
        return ends

    def _pause(self, sequence: Sequence) -> int:
        """Returns the position at which prefill pauses to copy the KV cache for the conversation's next turn, or -1.
        Only a cache that can't be truncated needs this."""
        if not self._prefixes or self._backend.can_rewind or sequence.new_tokens or sequence.scores_prompt:
            return -1
        return len(sequence.tokens) - OPENING_TOKENS

    def _score_prompts(self, ends: dict[Sequence, int]) -> None:
        segments = {}
        for sequence, planned in ends.items():
            if sequence.scores_prompt and (end := min(planned, len(sequence.tokens) - 1)) > sequence.cached:
                segments[sequence] = self._segment(sequence, end, end - sequence.cached)
        for sequence, rows in zip(segments, self._backend.forward_apart(list(segments.values())), strict=True):
            sequence.on_prompt(rows)

    def _decode(self, ends: dict[Sequence, int]) -> None:
        """Feeds each sequence up to its planned end, with any guesses. One that is then read whole gains tokens."""
        whole = [sequence for sequence, end in ends.items() if end == len(sequence.tokens)]
        guesses = self._guess(ends)
        segments = [
            self._segment(sequence, end, int(end == len(sequence.tokens)), guesses.get(sequence, ()))
            for sequence, end in ends.items()
            if end > sequence.cached
        ]
        started = time.perf_counter()
        tokens = dict(zip(whole, self._backend.next_tokens(segments, whole) if segments else [], strict=True))
        if self._speculator and len(guesses) == len(segments) > 0:
            self._speculator.timed(sum(wanted for _, _, wanted in segments), time.perf_counter() - started)
        for sequence in ends:
            if sequence in tokens and self._append(sequence, tokens[sequence], guesses.get(sequence)):
                self._finish(sequence)
            elif sequence.cache and sequence.cached == self._pause(sequence):
                self._keep(sequence, self._backend.new_cache(sequence.cached, sequence.cached, sequence.cache))

    def _guess(self, ends: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Returns the guesses of the sequences that are decoding. They share what the plan leaves of `step_tokens`, and
        none goes past its sequence's last token, or across LongRoPE's change of factors."""
        decoding = [sequence for sequence in ends if sequence.is_decoding]
        if not self._speculator or not decoding:
            return {}
        spare = self._limits.step_tokens - sum(end - sequence.cached for sequence, end in ends.items())
        room = {}
        for sequence in decoding:
            last = sequence.longest if sequence.cache.is_long else min(sequence.longest, self._backend.short_context)
            room[sequence] = min(int(last) - len(sequence.tokens), spare // len(decoding))
        return self._speculator.guess(room, self._backend.vocabulary)

    def _append(self, sequence: Sequence, tokens: Iterable[int], guesses: Tokens | None) -> bool:
        """Adds tokens until one is not what was guessed, and returns whether the sequence has ended. So each token is
        chosen from the very logits that it would have without guesses."""
        before, has_ended = len(sequence.tokens), False
        for token, guess in zip(tokens, [*(guesses or ()), None], strict=True):
            if (has_ended := sequence.append(token)) or token != guess:
                break
        if self._speculator and guesses is not None:
            sequence.cache.truncate(len(sequence.tokens) - 1)
            self._speculator.learn(sequence, len(sequence.tokens) - before)
        return has_ended

    def _segment(self, sequence: Sequence, end: int, wanted: int, guesses: Tokens = ()) -> Segment:
        needed = len(sequence.tokens) + len(guesses)
        if sequence.cache is None or sequence.cache.capacity < needed:
            sequence.cache = self._backend.new_cache(needed, sequence.longest, sequence.cache)
            sequence.cache.is_long = self._backend.is_long(len(sequence.tokens))
        if self._speculator:
            sequence.cache.guess_from(len(sequence.tokens))
        return sequence.cache, [*sequence.tokens[sequence.cache.length : end], *guesses], wanted + len(guesses)

    def _finish(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._keep(sequence, sequence.cache, sequence.guesser.draft_cache)
        sequence.cache, sequence.guesser = None, Guesser()

    def _keep(self, sequence: Sequence, cache: Any, draft_cache: Any = None) -> None:
        if self._prefixes and cache:
            self._prefixes.keep(Prefix(list(sequence.tokens), cache, sequence.sharing, draft_cache))

    def _evict_prefixes(self) -> None:
        while self._prefixes and self._prefixes.prefixes and self.kv_bytes > self._limits.kv_bytes:
            del self._prefixes.prefixes[0]


def generate(
    backend: Backend,
    prompts: abc.Sequence[Tokens],
    decoding: Decoding,
    generation_config: Mapping[str, Any],
    limits: Limits = UNLIMITED,
) -> list[list[int]]:
    """Implements `Engine.generate` for every local engine. `generation_config` fills in what `decoding` leaves out."""
    sampling = Sampling.from_transformers(decoding.sampling, sampling_defaults(generation_config))
    scheduler, outputs = Scheduler(backend, limits, decoding.prefixes, decoding.speculator), []
    for place, prompt in enumerate(prompts):
        done = partial(decoding.done, place)
        sequence = Sequence(list(prompt), sampling, decoding.random(place), decoding.max_new_tokens, done)
        outputs.append(scheduler.add(sequence).new_tokens)
    while len(scheduler):
        scheduler.step()
    return outputs
