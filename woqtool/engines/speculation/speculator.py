"""Chooses the guesses for a step. A guess is made only if its chance of saving a token's time outweighs its cost.

Timing decides only what is guessed, and a guess never decides a token. Every guess, and every estimate of a guess's
odds, comes from one sequence's own text.
"""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from woqtool.engines.speculation.estimates import Odds, StepTimes
from woqtool.engines.speculation.lookup import LONGEST_MATCH, Lookup
from woqtool.tokenization.interface import Tokens

if TYPE_CHECKING:
    from woqtool.engines.native.cpu import NativeEngine
    from woqtool.engines.scheduler import Backend, Segment, Sequence

MOST_GUESSES = 15
MARGIN = 1.1  # A guess must be worth this multiple of its cost, since both are estimates.
# A looked-up guess's kind follows from the length of its match. A drafted one's follows from the draft's confidence.
KIND_OF_MATCH = (0, 0, 1, 2, *[3] * (LONGEST_MATCH - 4), 4)
MATCH_PRIORS = (0.1, 0.25, 0.4, 0.6, 0.85)
CONFIDENCE_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.92)
FIRST_DRAFTED = len(MATCH_PRIORS)
ANY_DRAFTED, DRAFTED_PRIOR = FIRST_DRAFTED + len(CONFIDENCE_PRIORS), 0.65  # a guess that is yet to be drafted
PACE_MEMORY = 0.9
RETRY_STEPS = 64  # After so many steps without the draft, its time is measured afresh.
READING_FADE = 0.8  # Its time for a prompt then falls by this factor, so that one slow reading doesn't count for ever.
MOST_READ = 256  # The draft reads at most this many of a sequence's tokens in one step, so that others don't stall.
LIKELY_TOKENS = 256  # An answer is taken to go on for this many tokens, or for as many as it already has.
LIKELY_SAVING = 0.3  # the share of those tokens' time that a draft is taken to save


@dataclass
class Guesser:
    """What speculation keeps for one sequence."""

    lookup: Lookup = field(default_factory=Lookup)
    odds: Odds = field(default_factory=lambda: Odds((*MATCH_PRIORS, *CONFIDENCE_PRIORS, DRAFTED_PRIOR)))
    draft_cache: Any = None
    guesses: list[int] = field(default_factory=list)  # those of this step, of which the first `sent` are checked
    kinds: list[int] = field(default_factory=list)
    sent: int = 0
    chance: float = 1  # that all those which are sent are right
    pace: float = 1  # tokens for each step, lately

    def offer(self, token: int, kind: int, least_chance: float) -> bool:
        """Adds a guess, and returns whether it is likely enough to be checked."""
        self.guesses.append(token)
        self.kinds.append(kind)
        if self.chance * self.odds.of(kind) < least_chance:
            return False
        self.chance *= self.odds.of(kind)
        self.sent += 1
        return True

    def learn(self, written: Tokens) -> None:
        """Takes the step's new tokens. The last of them also tests, for free, a guess that was too unlikely to send."""
        self.odds.fade()
        for token, guess, kind in zip(written, self.guesses, self.kinds, strict=False):
            for counted in (kind, ANY_DRAFTED) if kind >= FIRST_DRAFTED else (kind,):
                self.odds.add(counted, token == guess)
        self.pace = PACE_MEMORY * self.pace + (1 - PACE_MEMORY) * len(written)
        self.guesses, self.kinds, self.sent, self.chance = [], [], 0, 1


class Speculator:
    def __init__(self, draft: "NativeEngine | None" = None) -> None:
        self._draft = draft
        self._steps, self._draft_steps = StepTimes(), StepTimes()
        self._rows = 0  # those of the step that is being planned
        self._undrafted_steps = 0
        self._reading_seconds = 0.0  # what the draft last took for each token of a prompt
        self.counts = Counter[str]()  # See `take_counts`.

    def cache_bytes(self, backend: "Backend", capacity: int) -> int:
        """Returns the memory that speculation adds to a sequence's KV cache."""
        return MOST_GUESSES * backend.guess_bytes + self.draft_bytes(capacity)

    def draft_bytes(self, capacity: int) -> int:
        return self._draft.cache_bytes(capacity) + MOST_GUESSES * self._draft.guess_bytes if self._draft else 0

    def resume(self, sequence: "Sequence", draft_cache: Any) -> None:
        """Takes the draft's KV cache of the prefix that a sequence reuses, so that the draft needn't read it again."""
        kept = min(sequence.reused, draft_cache.length)
        if self._fits_draft(sequence) and draft_cache.can_truncate(kept):
            self._copy_draft_cache(sequence, max(len(sequence.tokens), draft_cache.length), draft_cache).truncate(kept)

    def _fits_draft(self, sequence: "Sequence") -> bool:
        length = len(sequence.tokens) + sequence.guesser.sent
        return self._draft is not None and length <= (self._draft.max_context or sequence.longest)

    def _copy_draft_cache(self, sequence: "Sequence", needed: int, start: Any) -> Any:
        """Gives the sequence a draft's KV cache with room for `needed` positions, and returns it."""
        assert self._draft
        longest = min(sequence.longest, self._draft.max_context or sequence.longest)
        sequence.guesser.draft_cache = self._draft.new_cache(needed, max(needed, longest), start)
        return sequence.guesser.draft_cache

    def guess(self, room: Mapping["Sequence", int], vocabulary: int) -> dict["Sequence", list[int]]:
        """Returns the guesses for the sequences that are decoding, each of which has `room` for so many."""
        if self._steps:
            self._offer(room, vocabulary)
        return {sequence: sequence.guesser.guesses[: sequence.guesser.sent] for sequence in room}

    def _offer(self, room: Mapping["Sequence", int], vocabulary: int) -> None:
        self._rows = len(room)
        pace = sum(sequence.guesser.pace for sequence in room)
        # A token is worth the time that one takes at the present pace, and never more than without speculation.
        worth = min(self._steps.of(round(pace)) / pace, self._steps.of(len(room)) / len(room)) / MARGIN
        room = {sequence: min(most, MOST_GUESSES) for sequence, most in room.items() if most > 0}
        to_draft, to_read = {}, MOST_READ
        for sequence, most in room.items():
            guesser = sequence.guesser
            tokens, length = guesser.lookup.guess(sequence.tokens, most)
            kinds = [KIND_OF_MATCH[min(length + place, LONGEST_MATCH)] for place in range(len(tokens))]
            is_sure = bool(tokens) and guesser.odds.of(kinds[0]) > guesser.odds.of(ANY_DRAFTED)
            if not is_sure and self._is_worth_drafting(sequence, len(room), worth):
                to_read -= self._catch_up(sequence, to_read, worth)
                if _unread(sequence) <= MOST_GUESSES:
                    to_draft[sequence] = most
                    continue
            for token, kind in zip(tokens, kinds, strict=True):
                if not self._send(guesser, token, kind, worth):
                    break
        while to_draft:
            likely = self._draft_once(list(to_draft), vocabulary, worth)
            to_draft = {
                sequence: to_draft[sequence]
                for sequence in likely
                if sequence.guesser.sent < to_draft[sequence] and self._is_worth_drafting(sequence, len(likely), worth)
            }

    def _send(self, guesser: Guesser, token: int, kind: int, worth: float) -> bool:
        """Offers a guess at the price of the step's next row, and returns whether it is to be checked."""
        is_sent = guesser.offer(token, kind, self._steps.of_one_more(self._rows) / worth)
        self._rows += is_sent
        return is_sent

    def learn(self, sequence: "Sequence", count: int) -> None:
        """Takes note that a step has added `count` tokens to the sequence."""
        guesser, written = sequence.guesser, sequence.tokens[-count:]
        self.counts["drafted"] += guesser.sent
        self.counts["accepted"] += sum(a == b for a, b in zip(written, guesser.guesses[: guesser.sent], strict=False))
        guesser.learn(written)
        if guesser.draft_cache:
            guesser.draft_cache.truncate(min(guesser.draft_cache.length, len(sequence.tokens) - 1))

    def timed(self, rows: int, seconds: float) -> None:
        """Takes note of a step that only decoded."""
        self._steps.add(rows, seconds)
        self._undrafted_steps += 1
        if self._undrafted_steps % RETRY_STEPS == 0:
            self._draft_steps.clear()
            self._reading_seconds *= READING_FADE

    def _is_worth_drafting(self, sequence: "Sequence", together: int, worth: float) -> bool:
        guesser = sequence.guesser
        if not self._fits_draft(sequence):
            return False
        cost = self._draft_steps.of(together) / together if self._draft_steps else 0
        return (
            guesser.chance * guesser.odds.of(ANY_DRAFTED) * worth > self._steps.of_one_more(self._rows) + cost / MARGIN
        )

    def _catch_up(self, sequence: "Sequence", most: int, worth: float) -> int:
        """Has the draft read up to `most` of the tokens that it lacks, if the rest of the answer should repay reading
        them all. Returns how many it read."""
        assert self._draft
        unread, written = _unread(sequence), len(sequence.new_tokens)
        left = min(sequence.max_new_tokens - written, max(LIKELY_TOKENS, written))
        if unread <= MOST_GUESSES or not most or unread * self._reading_seconds > LIKELY_SAVING * left * worth:
            return 0
        cache, tokens, _ = self._draft_segment(sequence)
        count, started = min(unread - 1, most), time.perf_counter()
        self._draft.forward([(cache, tokens[:count], 0)])
        if count > MOST_GUESSES:
            self._reading_seconds = (time.perf_counter() - started) / count
        return count

    def _draft_segment(self, sequence: "Sequence") -> "Segment":
        """Returns the draft's KV cache for a sequence, with the tokens and the guesses that it lacks."""
        draft, guesser = self._draft, sequence.guesser
        assert draft
        tokens, cache = sequence.tokens + guesser.guesses, guesser.draft_cache
        if cache is None or cache.capacity < len(tokens):
            cache = self._copy_draft_cache(sequence, len(tokens), cache)
        cache.guess_from(len(sequence.tokens))
        known = [min(token, draft.vocabulary - 1) for token in tokens[cache.length :]]  # Its padding may be less.
        return cache, known, 1

    def _draft_once(self, sequences: list["Sequence"], vocabulary: int, worth: float) -> list["Sequence"]:
        """Drafts one more token for each sequence. Returns those whose guess is likely enough to be checked."""
        draft = self._draft
        assert draft
        segments, self._undrafted_steps = list(map(self._draft_segment, sequences)), 0
        started = time.perf_counter()
        logits = draft.logits(draft.forward(segments))[:, :vocabulary]
        best = logits.argmax(axis=1)
        with np.errstate(invalid="ignore"):
            confidences = np.nan_to_num(1 / np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1))
        if (rows := sum(len(tokens) for _, tokens, _ in segments)) <= 2 * len(segments):  # Otherwise it was a prefill.
            self._draft_steps.add(rows, time.perf_counter() - started)
        kinds = FIRST_DRAFTED + np.minimum(confidences * len(CONFIDENCE_PRIORS), len(CONFIDENCE_PRIORS) - 1)
        return [
            sequence
            for sequence, token, kind in zip(sequences, best.tolist(), kinds.astype(int).tolist(), strict=True)
            if self._send(sequence.guesser, token, kind, worth)
        ]


def _unread(sequence: "Sequence") -> int:
    """Returns how many of a sequence's tokens the draft has yet to read."""
    cache = sequence.guesser.draft_cache
    return len(sequence.tokens) - (cache.length if cache else 0)


def take_counts(speculator: Speculator | None) -> dict[str, int]:
    """Returns how many guesses were `drafted` and `accepted` since the last call."""
    counts = speculator.counts if speculator else Counter[str]()
    return {key: counts.pop(key, 0) for key in ("drafted", "accepted")}
