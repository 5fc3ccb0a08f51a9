import pytest
import torch

from tests import oracles
from tests.engines.native.test_cpu import TOKENS, native
from woqtool.engines.kv_cache import PrefixCache
from woqtool.engines.native import cpu
from woqtool.engines.sampling import Sampling
from woqtool.engines.scheduler import Limits, Scheduler, Sequence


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
        scheduler.step()
        assert scheduler.running == [first, dropped]
    small = first.cache.capacity
    scheduler.cancel(dropped)
    late = scheduler.add(writing(TOKENS[30:50], 2))
    for running in ([first, late], [first]):
        scheduler.step()
        assert scheduler.running == running
    while scheduler.running:
        large = first.cache.capacity
        scheduler.step()
    assert large > small
    assert first.new_tokens == greedy(oracle, TOKENS[:4], 70)
    assert late.new_tokens == greedy(oracle, TOKENS[30:50], 2)
    assert (len(dropped.new_tokens), dropped.cache) == (3, None)


@pytest.mark.parametrize(("shared", "reused"), [(0, 0), (1, 0), (17, 17), (40, 40)])
def test_a_shared_start_is_kept_and_the_rest_truncated(engine, oracle, shared, reused):
    scheduler, tokens = Scheduler(engine, prefixes=PrefixCache(2)), TOKENS[:shared] + TOKENS[100:105]
    earlier = scheduler.add(writing(TOKENS[:40], 9))
    scheduler.step()
    later = scheduler.add(writing(tokens, 4))
    while len(scheduler):
        scheduler.step()
    assert later.reused == reused
    assert (earlier.new_tokens, later.new_tokens) == (greedy(oracle, TOKENS[:40], 9), greedy(oracle, tokens, 4))


@pytest.mark.parametrize(
    ("sequences", "room", "is_continuous", "written"),
    [(2, [999], True, [2, 3, 1]), (2, [999], False, [2, 3, 0]), (3, [5, 8], True, [2, 3, 1]), (3, [], True, [2, 1, 0])],
)
def test_sequences_wait_in_order_until_they_fit(engine, oracle, sequences, room, is_continuous, written):
    """Their KV caches take 5, 8 and 5 positions. One sequence runs even without room."""
    scheduler = Scheduler(engine, Limits(sequences, sum(map(engine.cache_bytes, room)), is_continuous=is_continuous))
    added = [scheduler.add(writing(TOKENS[:4], count)) for count in (2, 5, 2)]
    for _ in range(3):
        scheduler.step()
    assert [len(sequence.new_tokens) for sequence in added] == written
    while len(scheduler):
        scheduler.step()
    expected = greedy(oracle, TOKENS[:4], 5)
    assert [sequence.new_tokens for sequence in added] == [expected[:2], expected, expected[:2]]
    assert all(sequence.cache is None for sequence in added)
