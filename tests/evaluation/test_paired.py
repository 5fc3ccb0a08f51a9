"""Seeded simulations, in which the truth is known."""

import math

import numpy as np
import pytest
import scipy.stats

from woqtool.evaluation.paired import compare
from woqtool.evaluation.scores import Metric, Samples, Tail


def mean(values, weights=None, exponential=False):
    return Metric.of(
        Samples(values.astype(float), np.ones(len(values)) if weights is None else weights, exponential), False
    )


def accuracy(random, count):
    right = random.random(count) < 0.3
    flipped = random.random(count) < np.where(right, 0.2, 0.05)
    return compare(mean(right ^ flipped), mean(right)).interval, 0.7 * 0.05 - 0.3 * 0.2


def perplexity(random, count):
    loss = random.gamma(1.5, 2.5, count)
    added = 0.3 + 0.4 * random.standard_t(5, count)
    other = mean(loss, exponential=True)
    return compare(mean(loss + added, exponential=True), other).interval, other.value * (math.exp(0.3) - 1)


def divergence(random, count):
    lengths = random.integers(100, 257, count).astype(float)
    difficulty = random.lognormal(-0.125, 0.5, count)  # with a mean of 1
    a, b = (mean(lengths * difficulty * kl * random.gamma(50, 1 / 50, count), lengths) for kl in (0.12, 0.1))
    return compare(a, b).interval, 0.02


@pytest.mark.parametrize(
    ("draw", "count"),
    [(accuracy, 100), (accuracy, 1000), (perplexity, 10), (perplexity, 500), (divergence, 8), (divergence, 64)],
)
def test_the_95_percent_interval_covers_the_truth_that_often(draw, count):
    random = np.random.default_rng(count)
    covered = [low <= truth <= high for (low, high), truth in (draw(random, count) for _ in range(2000))]
    assert 0.925 < np.mean(covered) < 0.975


def test_so_does_a_quantiles():
    random, lengths, covered = np.random.default_rng(0), np.full(16, 256.0), []
    for _ in range(120):
        a, b = (scale * random.exponential(size=4096) for scale in (1.2, 1))
        low, high = compare(
            *(Metric(np.quantile(x, 0.99), None, False, tail=Tail.of(x, lengths, 0.01)) for x in (a, b))
        ).interval
        covered.append(low <= 0.2 * math.log(100) <= high)
    assert 0.9 <= np.mean(covered) < 1


def test_a_means_interval_is_scipys_paired_t():
    a, b = np.random.default_rng(1).normal(size=(2, 30))
    assert compare(mean(a), mean(b)).interval == pytest.approx(tuple(scipy.stats.ttest_rel(a, b).confidence_interval()))


def test_flips_are_counted_in_both_directions_and_one_passage_gives_no_interval():
    comparison = compare(mean(np.array([1, 1, 0, 0, 0, 1])), mean(np.array([1, 0, 1, 1, 0, 1])))
    assert (comparison.gained, comparison.lost) == (1, 2)
    assert compare(mean(np.array([0.5])), mean(np.array([0.4]))).interval is None
