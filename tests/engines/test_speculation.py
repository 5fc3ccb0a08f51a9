"""Speculation must never change a token or a logit. The oracle is the same engine with `--speculate off`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import families, tiny
from tests.engines.native.test_cpu import TOKENS, native
from woqtool.engines.interface import Decoding
from woqtool.engines.kv_cache import PrefixCache, Sharing
from woqtool.engines.sampling import Sampling
from woqtool.engines.scheduler import Limits, Scheduler, Sequence
from woqtool.engines.speculation.estimates import StepTimes
from woqtool.engines.speculation.lookup import Lookup
from woqtool.engines.speculation.speculator import Speculator, take_counts


class Timed(Speculator):
    """Takes each row to cost `share` of a step, and the draft nothing, whatever the clock says."""

    def __init__(self, draft=None, share=0.0):
        super().__init__(draft)
        self._share = share
        self._draft_steps.add = lambda *_: None
        self.guessed = {}

    def guess(self, room, vocabulary):
        self._reading_seconds = 0
        guesses = super().guess(room, vocabulary)
        for sequence, own in guesses.items():
            self.guessed.setdefault(sequence, []).append(own)
        return guesses

    def timed(self, rows, seconds):
        super().timed(rows, 1 + self._share * rows)


class Recorded(Sequence):
    def choose(self, logits):
        vars(self).setdefault("seen", []).append(logits.tobytes())
        return super().choose(logits)


def never(*_):
    return False


def run(scheduler):
    while len(scheduler):
        scheduler.step()


def written(engine, speculator, seed, count=4):
    """Runs seeded requests that join one after another. Returns each one's tokens, and the logits of each token."""
    random, sequences = np.random.default_rng(seed), []
    scheduler = Scheduler(engine, Limits(sequences=3, step_tokens=64), PrefixCache(2), speculator)
    for place in range(count):
        prompt = TOKENS[: random.integers(1, 30)] * int(random.integers(1, 6))
        sampling = Sampling(random.choice([0, 0, 0.1, 1]), 3, repetition_penalty=random.choice([1, 1, 1.05]))
        stop = int(random.integers(40, 200))
        own = (np.random.default_rng([seed, place]), int(random.integers(2, 160)), lambda x, stop=stop: len(x) == stop)
        sequences.append(scheduler.add(Recorded(prompt, sampling, *own)))
    run(scheduler)
    return [(sequence.new_tokens, sequence.seen) for sequence in sequences]


@pytest.mark.parametrize("name", families.MODELS)
def test_no_guess_changes_a_token_or_a_logit(tmp_path, name):
    folder = families.save(name, tmp_path / "model")
    engine, draft = (native(woqtool.quantize(folder, f"{bits}.safetensors", bits=bits).path) for bits in (8, 4))
    expected = written(engine, None, seed := len(name))
    for speculator in (Timed(), Timed(draft)):
        assert written(engine, speculator, seed) == expected
    counts = take_counts(speculator)
    assert 0 < counts["accepted"] < counts["drafted"]


@pytest.mark.parametrize("name", ["gemma 3", "qwen3.5, odd heads", "lfm2"])
def test_wrong_guesses_leave_no_trace_in_a_full_ring_or_across_a_chunks_end(tmp_path, name):
    folder = families.save(name, tmp_path / "model", max_position_embeddings=1024)
    engine, random = native(woqtool.quantize(folder).path), np.random.default_rng(0)
    tokens = random.integers(100, size=800).tolist()
    plain, cache = (engine.new_cache(1024, 1024, None) for _ in range(2))
    expected = engine.forward([(plain, tokens, len(tokens))])
    while (start := cache.length) < len(tokens):
        right = tokens[start : start + random.integers(1, 12)]
        fed = right + random.integers(100, size=random.integers(5)).tolist()
        # Another sequence's prompt takes nearly all of the first chunk.
        before = [(engine.new_cache(256, 256, None), tokens[: random.integers(240, 256)], 0)] * (start % 5 == 0)
        cache.guess_from(start + 1)
        rows = engine.forward([*before, (cache, fed, len(fed))])
        assert rows[: len(right)].tobytes() == expected[start : start + len(right)].tobytes()
        cache.truncate(start + len(right))
        cache = engine.new_cache(1024, 1024, cache) if start % 3 == 0 else cache


def test_no_guess_comes_from_another_sequence(packed):
    engine = native(packed)
    secret = TOKENS[:20] + engine.generate([TOKENS[:20]], Decoding(40, never))[0]

    def first_guesses(others):
        speculator = Timed()
        speculator.timed(1, 0)
        scheduler = Scheduler(engine, Limits(), PrefixCache(2), speculator)
        for prompt in others:
            scheduler.add(Sequence(list(prompt), Sampling(0), None, 30))
        own = scheduler.add(Sequence(TOKENS[:20], Sampling(0), None, 40))
        run(scheduler)
        assert set(speculator.guessed[own][0]) <= set(own.tokens[:21])
        return speculator.guessed[own][0]

    assert first_guesses([secret]) == first_guesses([])


def test_a_draft_reads_a_long_prompt_in_pieces_and_only_if_the_answer_can_repay_that(tmp_path):
    path = woqtool.quantize(tiny.save("llama", tmp_path / "long", max_position_embeddings=1024)).path
    engine, draft = native(path), native(path)
    forward, read = draft.forward, []
    draft.forward = lambda segments: read.append(len(segments[0][1])) or forward(segments)

    def pieces(seconds_to_read):
        speculator = Speculator(draft)
        speculator._reading_seconds, read[:] = seconds_to_read, []
        speculator.timed = lambda rows, _: speculator._steps.add(rows, 100)
        prompt = np.random.default_rng(0).integers(100, size=600).tolist()
        engine.generate([prompt], Decoding(20, never, Sampling(10).to_transformers(), speculator=speculator))
        return read

    assert max(pieces(0)) == 256 and sum(read) > 600
    assert not pieces(100)


def test_one_slow_reading_does_not_silence_the_draft_for_ever(packed):
    engine = native(packed)
    speculator = Speculator(native(packed))
    speculator._reading_seconds, timed = 1e4, speculator.timed
    speculator.timed = lambda rows, _: timed(rows, 1)
    for _ in range(5000):
        speculator.timed(1, 0)
    forward, read = speculator._draft.forward, []
    speculator._draft.forward = lambda segments: read.append(segments) or forward(segments)
    engine.generate([TOKENS[:30]], Decoding(20, never, Sampling(10).to_transformers(), speculator=speculator))
    assert read


@pytest.mark.parametrize("shared", [40, 25])
def test_the_draft_reads_a_reused_prefix_once_and_guesses_as_if_it_had_read_it_again(packed, shared):
    engine, draft, read = native(packed), native(packed), []
    forward = draft.forward
    draft.forward = lambda segments: read.extend(segments[0][1]) or forward(segments)
    first = np.random.default_rng(0).permutation(100).tolist()
    second = first[:shared] + first[60:70]

    def second_turn(prefixes):
        scheduler = Scheduler(engine, Limits(), prefixes, speculator := Timed(draft))
        for prompt in (first[:40], second):
            read.clear()
            sequence = scheduler.add(Sequence(list(prompt), Sampling(0), None, 12))
            run(scheduler)
        return speculator.guessed[sequence], len(read), scheduler

    guesses, count, _ = second_turn(None)
    resumed, fewer, scheduler = second_turn(prefixes := PrefixCache(1))
    assert any(guesses) and resumed == guesses and fewer == count - shared
    (kept,) = prefixes.prefixes
    assert scheduler.kv_bytes == engine.cache_bytes(kept.cache.capacity) + draft.cache_bytes(kept.draft_cache.capacity)


def test_a_draft_takes_no_more_of_a_running_sequence_than_may_be_shared(packed):
    scheduler = Scheduler(native(packed), Limits(), PrefixCache(1), Timed(native(packed)))
    prompt = np.random.default_rng(0).permutation(100)[:50].tolist()
    first = scheduler.add(Sequence(list(prompt), Sampling(0), None, 100, sharing=Sharing(ends=(20, 50))))
    for _ in range(3):
        scheduler.step()
    assert first.guesser.draft_cache.length >= 50
    second = scheduler.add(Sequence(prompt[:45], Sampling(0), None, 100, sharing=Sharing(ends=(20, 45))))
    scheduler.step()
    assert second.guesser.draft_cache.length == second.reused == 20


@pytest.mark.parametrize("name", ["gemma 3", "lfm2"])
def test_a_sequence_that_is_cancelled_between_guesses_leaves_a_true_prefix(tmp_path, name):
    folder = families.save(name, tmp_path / "model")
    engine, draft = (native(woqtool.quantize(folder, f"{bits}.safetensors", bits=bits).path) for bits in (8, 3))
    for steps in range(3, 9):
        scheduler = Scheduler(engine, Limits(), PrefixCache(2), speculator := Timed(draft))
        first = scheduler.add(Sequence(TOKENS[:30], Sampling(0), None, 150))
        for _ in range(steps):
            scheduler.step()
        scheduler.cancel(first)
        later, alone = (Recorded([*first.tokens, 5], Sampling(0), None, 10) for _ in range(2))
        scheduler.add(later)
        run(scheduler)
        (plain := Scheduler(engine)).add(alone)
        run(plain)
        assert take_counts(speculator)["drafted"] and later.reused == len(first.tokens) - 1
        assert later.seen == alone.seen


@pytest.mark.parametrize("options", [{"compute": "fp32"}, {"compute": "bf16"}, {"kv_dtype": "int8"}, {"threads": 3}])
def test_that_holds_in_any_arithmetic(packed, options):
    engine = native(packed, **options)
    speculator = Timed(native(packed, compute="int8"))
    assert written(engine, speculator, 1) == written(engine, None, 1) and take_counts(speculator)["accepted"]


def test_little_is_guessed_where_guesses_fail_or_rows_are_dear(packed):
    engine = native(packed)

    def drafted(share, temperature):
        speculator = Timed(share=share)
        scheduler = Scheduler(engine, speculator=speculator)
        scheduler.add(Sequence(TOKENS[:20], Sampling(temperature), np.random.default_rng(0), 100))
        run(scheduler)
        return take_counts(speculator)["drafted"]

    assert drafted(0.2, temperature=10) <= 5 and drafted(100, temperature=0) < drafted(0, temperature=0)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 15))
def test_a_lookup_continues_the_longest_earlier_match(tokens, most):
    guesses, length = Lookup().guess(tokens, most)
    starts = {
        size: [start for start in range(size, len(tokens)) if tokens[start - size : start] == tokens[-size:]]
        for size in range(1, 13)
    }
    assert length == max((size for size in starts if starts[size]), default=0)
    assert guesses in [(tokens[start:] * most)[:most] for start in starts[length]] if length else not guesses


def test_the_cost_of_a_row_is_learned_despite_an_interruption():
    measured = [17.5, 17.7, 18.2, 19.6, 22.5, 25.5, 28.5, 32, 38.5, 42, 45, 48]  # about a Zen 5's, from 1 to 12 rows
    times = StepTimes()
    for step in range(60):
        times.add(1 + step % 12, measured[step % 12] + 1000 * (step == 30))
    assert [times.of(rows) for rows in range(1, 13)] == pytest.approx(measured, rel=0.1)
    assert times.of_one_more(1) < 1 < 3 < times.of_one_more(11) < 4.5


@pytest.mark.parametrize("seed", range(5))
def test_the_first_rows_stay_cheap_beside_the_noise_of_long_steps(seed):
    random, times = np.random.default_rng(seed), StepTimes()
    for rows in random.choice([1, 2, 3, 8, 16], 200).tolist():
        times.add(rows, max(18, 3.8 * rows) * random.uniform(0.8, 1.2))
    assert [times.of(1), times.of(16)] == pytest.approx([18, 61], rel=0.15)
    assert times.of_one_more(1) < 0.5 and 3 < times.of_one_more(12) < 4.5


def test_the_options(woq, packed, tmp_path):
    command = ("generate", packed, "--prompt", "one two one two", "--max-new-tokens", 60, "--json")
    plain, guessed = woq(*command, "--speculate", "off").json, woq(*command, "--draft", packed).json
    assert plain["token_ids"] == guessed["token_ids"] and plain["speculation"] == {"drafted": 0, "accepted": 0}
    assert guessed["speculation"]["drafted"] >= guessed["speculation"]["accepted"] > 0
    woq(*command[:-1], "--draft", packed, "--speculate", "off").fails(2, "--draft", "--speculate off")
    woq(*command[:-1], "--draft", packed, "--engine", "torch").fails(2, "native engine", "Leave out --draft")
    wider = woqtool.quantize(tiny.save("llama", tmp_path / "same"), "wider.safetensors", bits=8).path
    assert "wider.safetensors is larger than" in " ".join(woq(*command[:-1], "--draft", wider).err.split())
    woq(*command[:-1], "--draft", "absent.safetensors").fails(2, "absent.safetensors")

    other = tiny.save("llama", tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"~"', '"\\u2603"'))
    draft = woqtool.quantize(other, "other.safetensors").path
    woq(*command[:-1], "--draft", draft).fails(2, "other.safetensors", "another vocabulary", "'~'")
