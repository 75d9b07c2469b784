"""A run that one of its own checks stops keeps the steps that it has taken."""

import json
from collections import Counter

import pytest

from tests.support.runs import timeless, write_lines

ESTIMATOR = """
import itertools
from pathlib import Path

calls = itertools.count(1)


def estimate(experience):
    if next(calls) == 3 and Path(__file__).with_name("fail").exists():
        raise ValueError("not now")
    return experience.centred_rewards
"""


def saved_step(run):
    return json.loads(max(run.dir.glob("checkpoints/*/manifest.json")).read_text())["step"]


@pytest.mark.parametrize(
    "more",
    [[], pytest.param(["algorithm=ppo", "train.passes=2"], marks=pytest.mark.slow)],
    ids=["one update", "several updates"],
)
def test_a_stop_for_the_logprob_gap_saves_the_last_sound_step(run, more):
    """The first step is never stale, so it passes the limit that a stale one cannot."""
    write_lines(run.home / "prompts.jsonl", [{"prompt": f"{number}"} for number in range(30)])
    settings = ["rollout.max_staleness=2", "train.epochs=1", "train.learning_rate=1e-4", *more]
    run.train(*settings, "train.max_logprob_gap=1e-4", status=1)
    assert f"in step {run.step + 1} the sampler's log-probabilities" in run.stderr
    assert saved_step(run) == run.step > 0
    assert f"resuming after step {run.step}" in run.train(*settings).stdout
    assert Counter(sample["prompt_id"] for sample in run.samples) == dict.fromkeys(range(1, 31), 8)


@pytest.mark.slow
def test_a_failure_before_a_steps_updates_loses_nothing(run):
    (run.home / "own.py").write_text(ESTIMATOR)
    settings = ["train.estimator=own.py:estimate", "shaping.normalize=true"]
    weights, metrics = run.train(*settings).weights, run.metrics
    run.dir = run.home / "stopped"
    (run.home / "fail").touch()
    run.train(*settings, "run.dir=stopped", status=1)
    assert saved_step(run) == 2
    run.train(*settings, "run.dir=stopped")
    assert (run.weights, timeless(run.metrics)) == (weights, timeless(metrics))
