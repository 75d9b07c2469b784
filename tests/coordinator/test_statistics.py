"""Intervals and estimates, against SciPy and against counting."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from quartet_coordinator.metrics.statistics import (
    at_equal_length,
    mean_interval,
    paired_change,
    pass_at,
)

SEEDS, COUNTS = st.integers(0, 1000), st.integers(2, 60)


def bounds(interval):
    return interval.low, interval.high


@given(SEEDS, COUNTS)
def test_a_mean_and_a_paired_change_have_students_interval(seed, count):
    old, new = np.random.default_rng(seed).normal(5, 1, (2, count))
    ones = np.ones(count)
    expected = stats.ttest_1samp(old, 0).confidence_interval()
    assert bounds(mean_interval(old, ones)) == pytest.approx(expected, abs=2e-3)
    expected = stats.ttest_rel(new, old).confidence_interval()
    assert bounds(paired_change((old, ones), (new, ones))) == pytest.approx(expected, abs=2e-3)


@given(st.lists(st.booleans(), min_size=1, max_size=50))
def test_passes_and_fails_have_wilsons_interval(passes):
    expected = stats.binomtest(sum(passes), len(passes)).proportion_ci(method="wilson")
    assert bounds(mean_interval(passes, [1] * len(passes))) == pytest.approx(expected, abs=1e-6)


def test_an_interval_over_prompts_of_unequal_weight_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        sizes = random.integers(1, 9, 60)
        interval = mean_interval(random.binomial(sizes, random.beta(1, 3, 60)) / sizes, sizes)
        covered += interval.low < 0.25 < interval.high
    assert 925 < covered < 975


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passes, k):
    subsets = list(itertools.combinations(passes, k := min(k, len(passes))))
    assert pass_at(k, len(passes), sum(passes)) == pytest.approx(np.mean(list(map(any, subsets))))


def games(random, count=300):
    """Two models of equal worth, a judge that likes length, and one model that is longer."""
    longer = random.normal(60, 100, count)
    feature = np.tanh(longer / longer.std())
    return random.binomial(2, special.expit(2 * feature)) / 2, np.ones(count), longer, feature


def test_the_win_rate_at_equal_length_is_the_logistic_fits():
    wins, weights, longer, feature = games(np.random.default_rng(0))

    def loss(fit):
        logits = fit[0] + fit[1] * feature
        return (np.logaddexp(0, logits) - wins * logits).sum()

    expected = special.expit(optimize.minimize(loss, [0, 0]).x[0])
    assert at_equal_length(wins, weights, longer).mean() == pytest.approx(expected, abs=1e-3)


def test_length_alone_wins_nothing_at_equal_length():
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        wins, weights, longer, _ = games(random)
        assert mean_interval(wins, weights).low > 0.5
        interval = mean_interval(at_equal_length(wins, weights, longer), weights)
        covered += interval.low < 0.5 < interval.high
    assert covered > 180


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 1]), st.integers(-500, 500)), min_size=1))
def test_any_games_give_a_win_rate(played):
    wins, longer = zip(*played, strict=True)
    values = at_equal_length(wins, [1] * len(wins), longer)
    assert values is None or -1e-9 <= values.mean() <= 1 + 1e-9


def test_a_side_that_is_always_far_longer_has_no_rate_at_equal_length():
    wins, weights, longer, _ = games(np.random.default_rng(0))
    assert at_equal_length(wins, weights, longer + 600) is None
