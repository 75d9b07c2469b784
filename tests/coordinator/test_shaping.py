import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.kl import kl_estimate
from quartet_coordinator.algorithms.schedules import adapted_kl_coef, lr_multiplier
from quartet_coordinator.algorithms.shaping import Moments, shape_rewards
from quartet_coordinator.settings.rewards import ShapingConfig
from tests.support.episodes import episode

EPISODES = [episode(2, [1] * 6), episode(2, [1] * 9), episode(-4, [1] * 10, stopped=False)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 2, -4]),
        ({"overlong_share": 0.4}, [2, 1.25, -5]),
        ({"overlong_share": 0.4, "unfinished_scale": 0.5}, [2, 1.25, -2.5]),
        ({"unfinished_reward": -1.0}, [2, 2, -1]),
        ({"clip": 3.0}, [2, 2, -3]),
        ({"normalize": True}, [0.5**0.5, 0.5**0.5, -(2**0.5)]),
        ({"unfinished_reward": 5.0, "whiten": True}, [3 - 0.5**0.5, 3 - 0.5**0.5, 3 + 2**0.5]),
    ],
)
def test_shaping(settings, expected):
    assert shape_rewards(EPISODES, ShapingConfig(**settings), Moments())[0] == pytest.approx(
        expected
    )


@given(st.lists(st.lists(st.floats(-100, 100), min_size=1, max_size=5), min_size=1, max_size=5))
def test_running_moments_are_those_of_all_rewards(steps):
    moments, rewards = Moments(), np.concatenate(steps)
    for step in steps:
        moments = moments.including(np.array(step))
    assert (moments.mean, moments.variance) == pytest.approx(
        (rewards.mean(), rewards.var()), abs=1e-8
    )


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.7, 0.4, 0.1]),
        ("cosine", [1, 0.775, 0.325, 0.1]),
    ],
)
def test_learning_rate_schedules(configure, schedule, after_warmup):
    train = configure(f"train.schedule={schedule}", "train.warmup_steps=2").train
    assert [lr_multiplier(train, step, 6) for step in range(1, 7)] == pytest.approx(
        [0.5, 1, *after_warmup]
    )


@pytest.mark.parametrize(("kl", "factor"), [(2.2, 1.01), (9, 1.02), (0, 0.98), (math.nan, 1)])
def test_the_kl_controller(configure, kl, factor):
    train = configure("train.kl_target=2", "train.kl_horizon=640").train
    assert adapted_kl_coef(train, 0.1, kl, 64) == pytest.approx(0.1 * factor)


def test_kl_estimates():
    values = [kl_estimate(np.float32([0.5]), name)[0] for name in ("k1", "k2", "k3")]
    assert values == pytest.approx([0.5, 0.125, math.exp(-0.5) - 0.5])
