import statistics
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import QuartetError
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.base import Estimate, Experience
from tests.support.episodes import experience_of

# Each episode's group, reward and length.
EPISODES = st.lists(
    st.tuples(st.integers(0, 3), st.floats(-5, 5), st.integers(1, 6)), min_size=1, max_size=16
)


def estimate(config, episodes, **columns):
    groups, rewards, lengths = map(np.array, zip(*episodes, strict=True))
    return ALGORITHMS[config.algorithm].estimate(
        experience_of(config, rewards.astype(float), groups, lengths, **columns)
    )


@given(EPISODES)
def test_grpo_standardises_within_groups_wherever_their_episodes_lie(configure, episodes):
    expected = []
    for group, reward, length in episodes:
        peers = [r for g, r, _ in episodes if g == group]
        deviation = statistics.stdev(peers) if len(peers) > 1 else 0
        expected += [(reward - statistics.mean(peers)) / (deviation + 1e-6)] * length
    np.testing.assert_allclose(estimate(configure(), episodes).advantages, expected, atol=1e-5)


@given(st.floats(-1e9, 1e9) | st.just(0.1), st.integers(2, 17))
def test_equal_rewards_have_no_advantage_at_all(configure, reward, size):
    for name in ("grpo", "dr-grpo", "rloo", "reinforce++-baseline"):
        assert not estimate(
            configure(f"algorithm={name}"), [(0, reward, 2)] * size
        ).advantages.any()


@given(EPISODES, st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_gae_is_the_discounted_sum_of_td_errors(configure, episodes, gamma, lam, seed):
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

    config = configure("algorithm=ppo", f"train.gamma={gamma}", f"train.gae_lambda={lam}")
    result = estimate(config, episodes, values=values, penalties=penalties)
    np.testing.assert_allclose(result.returns, raw + values, atol=1e-4)
    np.testing.assert_allclose(result.advantages, raw, atol=1e-4)


def test_a_penalty_counts_against_its_token_and_those_before(configure):
    penalties = np.array([0.1, 0.2, 0.4], np.float32)
    sampled = [(0, 1, 2), (0, 1, 1)]
    assert estimate(configure(), sampled, penalties=penalties).advantages == pytest.approx(
        [-0.3, -0.2, -0.4]
    )
    config = configure("algorithm=reinforce++", "train.gamma=0.5")
    assert estimate(config, sampled, penalties=penalties).advantages == pytest.approx(
        [0.3, 0.8, 0.6]
    )
    config = configure("algorithm=on-policy-distill", "model.teacher=big")
    result = estimate(
        config, sampled, penalties=penalties, teacher_log_ratios=np.ones(3, np.float32)
    )
    assert result.advantages == pytest.approx([0.9, 0.8, 0.6])


@given(EPISODES)
def test_group_baselines(configure, episodes):
    centred, left_out = [], []
    for index, (group, reward, length) in enumerate(episodes):
        others = [r for i, (g, r, _) in enumerate(episodes) if g == group and i != index]
        centred += [reward - statistics.mean([reward, *others])] * length
        left_out += [reward - statistics.mean(others or [reward])] * length
    for overrides, expected in [
        (["algorithm=dr-grpo"], centred),
        (["algorithm=reinforce++-baseline"], centred),
        (["algorithm=rloo"], left_out),
        (["algorithm=rloo", "shaping.advantage_clip=1"], np.clip(left_out, -1, 1)),
    ]:
        np.testing.assert_allclose(
            estimate(configure(*overrides), episodes).advantages, expected, atol=1e-5
        )


def test_an_estimate_that_is_not_per_token_is_refused():
    experience = Experience(np.array([1.0, 0]), np.zeros(2, int), np.array([2, 2]))
    per_rollout = replace(ALGORITHMS["grpo"], estimate=lambda e: Estimate(e.centred_rewards))
    no_returns = replace(ALGORITHMS["grpo"], has_critic=True)
    for algorithm in (per_rollout, no_returns):
        with pytest.raises(QuartetError, match="one number for each of the 4 tokens"):
            algorithm.checked_estimate(experience)
