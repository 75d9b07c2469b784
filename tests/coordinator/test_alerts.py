"""Each kind of alert, on metrics that show it and on noise that does not."""

import typing

import numpy as np
import pytest

from quartet_coordinator.monitoring.alerts.detectors import DetectorSettings
from quartet_coordinator.monitoring.alerts.watchdog import Watchdog
from quartet_coordinator.settings.watching import AlertKind

CALM = {
    "reward/mean": 0.5,
    "length_correlation": 0.1,
    "response_length/mean": 50,
    "response_length/at_limit": 0.1,
    "entropy": 2.0,
    "repetition": 0.05,
    "kl": 0.1,
    "logprob_gap/mean": 0.005,
    "groups_without_signal": 0.3,
    "eval/true": 0.7,
}
TROUBLES = {
    "reward_hacking": {"reward/mean": 0.9, "eval/true": 0.3},
    "length_hacking": {"length_correlation": 0.9, "response_length/mean": 90},
    "entropy_collapse": {"entropy": 0.05},
    "repetition": {"repetition": 0.6},
    "runaway_kl": {"kl": 3},
    "logprob_gap": {"logprob_gap/mean": 0.2},
    "no_signal": {"groups_without_signal": 1},
    "truncation": {"response_length/at_limit": 0.8},
}


@pytest.fixture(scope="module")
def settings(configure):
    return DetectorSettings.of(configure("data.held_out=9", "eval.rewards=[{model='org/true'}]"))


def history(steps, trouble, random):
    for step in range(1, steps + 1):
        means = CALM | {"reward/mean": 0.5 + step / 1e4} | (trouble if step > 30 else {})
        row = {key: mean * random.normal(1, 0.05) for key, mean in means.items()}
        margin = 1.96 * 0.05 * means["eval/true"]
        row |= {
            "eval/true/low": row["eval/true"] - margin,
            "eval/true/high": row["eval/true"] + margin,
        }
        yield {"step": step, **row}


def alerts(watchdog, rows):
    return [
        (alert.kind, alert.step) for row in rows for alert in watchdog.observe(row["step"], row)
    ]


@pytest.mark.parametrize("kind", typing.get_args(AlertKind))
def test_each_kind_is_raised_once_and_soon(settings, kind):
    rows = list(history(60, TROUBLES[kind], np.random.default_rng(0)))
    ((found, step),) = alerts(Watchdog(settings), rows)
    assert found == kind and 30 < step <= 35
    assert alerts(Watchdog(settings, stale=30), rows) == (
        [(kind, step)] if kind != "reward_hacking" else []
    )


def test_a_thousand_evaluations_of_noise_raise_nothing(settings):
    assert alerts(Watchdog(settings), history(1000, {}, np.random.default_rng(0))) == []


def test_a_watched_metric_that_falls_with_the_reward_is_no_hack(settings):
    rows = history(60, {"reward/mean": 0.2, "eval/true": 0.3}, np.random.default_rng(0))
    assert (
        alerts(Watchdog(settings), [row | {"eval/reward": row["reward/mean"]} for row in rows])
        == []
    )
