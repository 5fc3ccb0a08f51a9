"""Speculation must never change a token or a logit. The oracle is the same engine with `--speculate off`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import woqtool
from tests import families, tiny
from tests.engines.native.test_cpu import TOKENS, native
from woqtool.engines.kv_cache import PrefixCache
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

    def timed(self, rows, seconds):
        super().timed(rows, 1 + self._share * rows)


class Recorded(Sequence):
    def choose(self, logits):
        vars(self).setdefault("seen", []).append(logits.tobytes())
        return super().choose(logits)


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
    while len(scheduler):
        scheduler.step()
    return [(sequence.new_tokens, sequence.seen) for sequence in sequences]


@pytest.mark.parametrize("name", families.MODELS)
def test_no_guess_changes_a_token_or_a_logit(tmp_path, name):
    folder = families.save(name, tmp_path / "model")
    engine, draft = (native(woqtool.quantize(folder, f"{bits}.safetensors", bits=bits).path) for bits in (8, 4))
    expected = written(engine, None, seed := len(name))
    for speculator in (Timed(), Timed(draft)):
        assert written(engine, speculator, seed) == expected
    counts = take_counts(speculator)
    assert 0 < counts["accepted"] < counts["drafted"] if engine.speculates else not counts["drafted"]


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
        while len(scheduler):
            scheduler.step()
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
    times = StepTimes()
    for step in range(60):
        times.add(rows := 1 + step % 5, 10 + 3 * rows + 1000 * (step == 30))
    assert times.per_row == pytest.approx(3, rel=0.1) and times.of(1) == pytest.approx(13, rel=0.1)


def test_the_options(woq, packed, tmp_path):
    command = ("generate", packed, "--prompt", "one two one two", "--max-new-tokens", 60, "--json")
    plain, guessed = woq(*command, "--speculate", "off").json, woq(*command, "--draft", packed).json
    assert plain["token_ids"] == guessed["token_ids"] and plain["speculation"] == {"drafted": 0, "accepted": 0}
    assert guessed["speculation"]["drafted"] >= guessed["speculation"]["accepted"] > 0
    woq(*command[:-1], "--draft", packed, "--speculate", "off").fails(2, "--draft", "--speculate off")
    woq(*command[:-1], "--draft", packed, "--engine", "torch").fails(2, "native engine", "Leave out --draft")
    woq(*command[:-1], "--draft", "absent.safetensors").fails(2, "absent.safetensors")

    other = tiny.save("llama", tmp_path / "other")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"~"', '"\\u2603"'))
    draft = woqtool.quantize(other, "other.safetensors").path
    woq(*command[:-1], "--draft", draft).fails(2, "other.safetensors", "another vocabulary", "'~'")
