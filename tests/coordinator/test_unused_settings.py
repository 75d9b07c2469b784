"""A setting that would do nothing is refused, or named when the run starts."""

import re
import typing

import numpy as np
import pytest
import tomli_w

from quartet.errors import InputError
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.cli.batch_job import job_config
from quartet_coordinator.config.unused import idle_settings
from quartet_coordinator.monitoring.alerts.detectors import DetectorSettings
from quartet_coordinator.monitoring.alerts.watchdog import Watchdog
from quartet_coordinator.settings.watching import AlertKind
from tests.coordinator.test_alerts import TROUBLES, history

REINFORCEMENT = [
    *("train.clip=0.3", "train.clip_high=0.3", "train.dual_clip=3", "train.ratio=sequence"),
    *("train.gamma=0.9", "train.gae_lambda=0.5", "train.value_clip=1", "train.kl_in=reward"),
    *("train.kl_estimator=k2", "train.correction=none", "train.correction_high=2"),
    *("train.whiten_advantages=true", "train.critic_learning_rate=1", "train.max_logprob_gap=1"),
]


def basics(name):
    algorithm = ALGORITHMS[name]
    teacher = ["model.teacher=org/teacher"] if algorithm.has_teacher else []
    return [f"algorithm={name}", *teacher, *(["rewards=[]"] if not algorithm.samples else [])]


@pytest.mark.parametrize(
    "name", [name for name, algorithm in ALGORITHMS.items() if algorithm.objective]
)
def test_a_method_without_a_policy_gradient_refuses_its_settings(configure, name):
    assert idle_settings(configure(*basics(name))) == []
    for setting in REINFORCEMENT:
        with pytest.raises(InputError, match=setting.partition("=")[0]):
            configure(*basics(name), setting)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("grpo", "train.gae_lambda=0.5"),
        ("grpo", "train.value_clip=1"),
        ("grpo", "data.train_on=all"),
        ("grpo", "train.muon_momentum=0.5"),
        ("grpo", "train.kl_horizon=5"),
        ("grpo", "rollout.filter_range=[0.1, 0.9]"),
        ("grpo", "rollout.filter_by=a/b"),
        ("grpo", "alerts.stop=['reward_hacking']"),
        ("dapo", "alerts.stop=['runaway_kl']"),
        ("on-policy-distill", "shaping.normalize=true"),
        ("rejection-sampling", "shaping.advantage_clip=1"),
        ("sft", "rollout.filter=equal"),
        ("sft", "model.reference=org/other"),
        ("sft", "alerts.stop=['entropy_collapse']"),
        ("kto", "train.average=sum"),
    ],
)
def test_a_setting_without_an_effect_is_refused(configure, name, setting):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        configure(*basics(name), setting)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rollout.temperature=0.7", "use --temperature"),
        ("rollout.max_new_tokens=9", "use --max-new-tokens"),
        ("train.learning_rate=1", "only to training"),
    ],
)
def test_an_evaluation_refuses_what_it_would_ignore(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        job_config("eval", {"model": {"name": "m"}, "data": {}}, [setting], tmp_path)


def test_settings_that_stages_share_or_that_are_switched_off_are_named(configure):
    sft = configure(*basics("sft"), "rollout.prompts_per_step=2")
    assert idle_settings(sft) == ["rollout.prompts_per_step"]
    assert idle_settings(configure("train.clip=0.1")) == ["train.clip"]
    assert idle_settings(configure("train.clip=0.1", "train.passes=2")) == []


def test_a_run_that_was_begun_with_an_unused_setting_keeps_it(configure, tmp_path):
    settings = [*basics("sft"), f"run.dir={tmp_path}"]
    stored = configure(*settings).model_dump(exclude_none=True)
    stored["train"]["clip"] = 0.3
    (tmp_path / "config.toml").write_text(tomli_w.dumps(stored))
    assert idle_settings(configure(*settings, "train.clip=0.3")) == ["train.clip"]
    for other in ("train.clip=0.4", "train.gamma=0.9"):
        with pytest.raises(InputError, match="does not apply to sft"):
            configure(*settings, other)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_alerts_advise_only_what_the_run_accepts(configure, name):
    """A method that samples nothing has no alerts: its entropy is meant to fall."""
    samples = ALGORITHMS[name].samples
    settings = [
        *basics(name),
        *(["data.held_out=9", "eval.rewards=[{model='org/true'}]"] if samples else []),
    ]
    config, alerts = configure(*settings), []
    for kind in typing.get_args(AlertKind):
        watchdog = Watchdog(DetectorSettings.of(config))
        for row in history(36, TROUBLES[kind], np.random.default_rng(0)):
            alerts += watchdog.observe(row["step"], row)
    assert bool(alerts) == samples
    advised = re.findall(
        r"(?:train|rollout|shaping)\.\w+", " ".join(alert.advice for alert in alerts)
    )
    for key in set(advised):
        value = 3 if key.startswith("rollout.") else 0.75
        configure(*settings, f"{key}={value}")
