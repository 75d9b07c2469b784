import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.base import Experience

# Each episode's group, reward and length.
EPISODES = st.lists(
    st.tuples(st.integers(0, 3), st.floats(-5, 5), st.integers(1, 6)), min_size=1, max_size=16
)


def experience(episodes, **columns):
    groups, rewards, lengths = map(np.array, zip(*episodes, strict=True))
    return Experience(rewards.astype(float), groups, lengths, **columns)


@given(EPISODES)
def test_grpo_standardises_within_groups_wherever_their_episodes_lie(configure, episodes):
    expected = []
    for group, reward, length in episodes:
        peers = [r for g, r, _ in episodes if g == group]
        deviation = statistics.stdev(peers) if len(peers) > 1 else 0
        expected += [(reward - statistics.mean(peers)) / (deviation + 1e-6)] * length
    estimate = ALGORITHMS["grpo"].estimate(experience(episodes), configure().train)
    np.testing.assert_allclose(estimate.advantages, expected, atol=1e-5)


@given(st.floats(-1e9, 1e9) | st.just(0.1), st.integers(2, 17))
def test_equal_rewards_have_no_advantage_at_all(configure, reward, size):
    estimate = ALGORITHMS["grpo"].estimate(experience([(0, reward, 2)] * size), configure().train)
    assert not estimate.advantages.any()


@given(EPISODES, st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_gae_is_the_discounted_sum_of_surprises(configure, episodes, gamma, lam, seed):
    total = sum(length for *_, length in episodes)
    values, penalties = np.random.default_rng(seed).normal(size=(2, total)).astype(np.float32)
    raw, start = [], 0
    for _, reward, length in episodes:
        v = [*values[start : start + length].tolist(), 0]
        r = [reward * (t == length - 1) - float(penalties[start + t]) for t in range(length)]
        deltas = [r[t] + gamma * v[t + 1] - v[t] for t in range(length)]
        raw += [
            sum((gamma * lam) ** k * d for k, d in enumerate(deltas[t:])) for t in range(length)
        ]
        start += length

    train = configure("algorithm=ppo", f"train.gamma={gamma}", f"train.gae_lambda={lam}").train
    estimate = ALGORITHMS["ppo"].estimate(
        experience(episodes, values=values, penalties=penalties), train
    )

    whitened = (np.array(raw) - statistics.fmean(raw)) / (statistics.pvariance(raw) + 1e-8) ** 0.5
    np.testing.assert_allclose(estimate.returns, raw + values, atol=1e-4)
    np.testing.assert_allclose(estimate.advantages, whitened, atol=1e-4)


def test_a_penalty_counts_against_its_token_and_those_before(configure):
    penalties = np.array([0.1, 0.2, 0.4], np.float32)
    played = experience([(0, 1, 2), (0, 1, 1)], penalties=penalties)
    assert ALGORITHMS["grpo"].estimate(played, configure().train).advantages == pytest.approx(
        [-0.3, -0.2, -0.4]
    )
