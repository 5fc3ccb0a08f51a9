import numpy as np
import pytest
import torch

from tests import oracles
from tests.engines.native.test_cpu import TOKENS, native
from woqtool.engines.native import cpu
from woqtool.engines.sampling import Sampling
from woqtool.engines.scheduler import Scheduler, Sequence


@pytest.fixture(scope="module")
def engine(packed):
    return native(packed, compute="fp32")


@pytest.fixture(scope="module")
def oracle(llama, packed):
    return oracles.dequantized_model(llama, packed)


def writing(prompt, count):
    return Sequence(list(prompt), sampling=Sampling(), max_new_tokens=count)


def greedy(oracle, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(oracle(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_sequences_join_and_leave_while_their_caches_grow(engine, oracle, monkeypatch):
    monkeypatch.setattr(cpu, "SPARE_POSITIONS", 1)
    scheduler = Scheduler(engine)
    first, dropped = scheduler.add(writing(TOKENS[:4], 70)), scheduler.add(writing(TOKENS[9:20], 70))
    for _ in range(3):
        assert scheduler.step() == []
    small = first.cache.capacity
    scheduler.cancel(dropped)
    late, scored = scheduler.add(writing(TOKENS[30:50], 2)), scheduler.add(Sequence(TOKENS[:9], scored=3))
    assert [scheduler.step(), scheduler.step()] == [[scored], [late]]
    while scheduler.running:
        scheduler.step()
    assert first.cache.capacity > small
    assert first.new_tokens == greedy(oracle, TOKENS[:4], 70)
    assert late.new_tokens == greedy(oracle, TOKENS[30:50], 2)
    assert (len(dropped.new_tokens), dropped.cache) == (3, None)
    assert oracles.relative_error(engine.logits(scored.hidden), oracle(torch.tensor([TOKENS[:9]])).logits[0, 6:]) < 1e-4


@pytest.mark.parametrize("shared", [0, 1, 17, 40])
def test_a_shared_start_is_kept_and_the_rest_truncated(engine, shared):
    scheduler, tokens = Scheduler(engine), TOKENS[:shared] + TOKENS[100:105]
    earlier = scheduler.add(Sequence(TOKENS[:40]))
    scheduler.step()
    later, alone = scheduler.add(Sequence(tokens, 2), like=earlier), scheduler.add(Sequence(tokens, 2))
    assert (later.cached, earlier.cached) == (shared, 40)
    scheduler.step()
    np.testing.assert_array_equal(later.hidden, alone.hidden)
