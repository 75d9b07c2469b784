"""Which settings have no effect on a run or a job, and why."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, get_args

from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.settings.rewards import ShapingConfig
from quartet_coordinator.settings.schema import Config, EvalConfig
from quartet_coordinator.settings.steps import CorrectionKeys, KlKeys, ObjectiveKeys, TrainConfig
from quartet_coordinator.settings.watching import AlertKind, AlertsConfig

# A rule is a condition, the settings that have no effect if it holds, and the end of the message.
_Rules = Iterator[tuple[object, Iterable[str], str]]


def _keys(section: str, *names: str) -> list[str]:
    return [f"{section}.{name}" for name in names]


_CLIPPING = _keys("train", "clip", "clip_high", "dual_clip", "ratio")
_REINFORCEMENT = [
    *_CLIPPING,
    *_keys("train", *KlKeys.model_fields, *CorrectionKeys.model_fields),
    *_keys("train", "entropy_coef", "estimator", "loss", "mini_batches", "whiten_advantages"),
    *("train.gamma", "shaping.advantage_clip", "environment.turn_discount"),
]
_CRITIC = _keys("train", "gae_lambda", "value_clip", "critic_learning_rate")
_METHODS = _keys("train", *ObjectiveKeys.model_fields)
_FILTER = _keys("rollout", "filter", "filter_range", "filter_by")
_SHAPING = _keys("shaping", *ShapingConfig.model_fields)
_WITHOUT_DROPOUT = "the trainer must give its samples the probabilities that they were drawn with"
_STEP_SIZE = _keys("rollout", "prompts_per_step", "samples_per_prompt", "max_staleness")


def _of_algorithm(config: Config) -> _Rules:
    algorithm, train = ALGORITHMS[config.algorithm], config.train
    objective, reason = algorithm.objective, f"does not apply to {algorithm.name}"
    used = _keys("train", *objective.settings) if objective else []
    yield True, [key for key in _METHODS if key not in used], reason
    yield objective, _REINFORCEMENT, reason
    yield not objective, ["train.batch_size"], reason
    yield objective and not objective.averages, ["train.average"], reason
    yield not algorithm.samples, ["train.passes", *_FILTER], reason
    yield algorithm.samples, ["data.train_on"], reason
    yield algorithm.samples, ["model.lora_dropout"], f"{reason}: {_WITHOUT_DROPOUT}"
    yield not (objective and objective.conditions), ["data.condition"], reason
    yield objective and not objective.needs_reference, ["model.reference"], reason
    # A user's estimator gets the whole config and the rewards, and may have a use for these.
    if not train.estimator:
        yield not algorithm.has_critic, _CRITIC, f"{reason}, which has no critic"
        yield algorithm.has_teacher, _SHAPING, f"{reason}, which does not learn from rewards"


def _of_features(config: Config) -> _Rules:
    train, rollout = config.train, config.rollout
    yield train.loss, _CLIPPING, "is part of the clipped objective, which train.loss replaces"
    yield train.optimizer != "muon", ["train.muon_momentum"], 'needs train.optimizer = "muon"'
    yield not train.kl_target, ["train.kl_horizon"], "needs train.kl_target"
    yield rollout.filter != "range", ["rollout.filter_range"], 'needs rollout.filter = "range"'
    yield rollout.filter == "none", ["rollout.filter_by"], "needs rollout.filter"
    yield not rollout.speculate, ["rollout.speculative_tokens"], "needs rollout.speculate"
    model = config.model
    # Only a config that sets the key is worth asking the hub whether its model is an adapter.
    has_adapter = model.lora_rank or (model.lora_tokens != "auto" and model.has_adapter)
    yield not has_adapter, ["model.lora_tokens"], "needs model.lora_rank, such as 16"
    yield config.data.has_images, ["model.special_tokens"], "cannot go with data.images_key"


def _of_session() -> _Rules:
    """A user's loop decides for itself what the built-in one takes from these settings."""
    loop = [*_METHODS, *_CRITIC, *_SHAPING, *_FILTER, "rollout.max_staleness", "model.critic"]
    loop += _keys("train", "steps", "epochs", "batch_size", "passes", "mini_batches", "average")
    loop += _keys("train", "learning_rate", "warmup_steps", "warmup_share", "final_rate_share")
    loop += _keys("train", "schedule", "kl_coef", "kl_in", "kl_target", "max_logprob_gap")
    loop += _keys("train", "estimator", "whiten_advantages", "gamma", "critic_warmup")
    loop += _keys("train", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints")
    loop += [*_keys("alerts", *AlertsConfig.model_fields), *_keys("eval", *EvalConfig.model_fields)]
    loop += [*_keys("data", "train", "eval", "blend"), "model.teacher", "ray.max_replicas"]
    yield True, loop, "does not apply to a session, where your own loop decides that"
    yield True, ["model.lora_dropout"], f"does not apply to a session: {_WITHOUT_DROPOUT}"


def _of_job(job: str) -> _Rules:
    training = _keys("train", *TrainConfig.model_fields)
    training += [*_keys("alerts", *AlertsConfig.model_fields), *_SHAPING, *_FILTER]
    training += ["rollout.prompts_per_step", "rollout.max_staleness", "model.special_tokens"]
    yield True, training, "applies only to training"
    if job == "eval":
        reason = "does not apply to `quartet eval`"
        options = {
            "--temperature": ["rollout.temperature", "eval.temperature"],
            "--samples": ["rollout.samples_per_prompt", "eval.samples_per_prompt"],
            "--max-new-tokens": ["rollout.max_new_tokens"],
            "--rows": ["data.rows", "data.eval_rows"],
        }
        for option, keys in options.items():
            yield True, keys, f"{reason}; use {option}"
        yield True, _keys("eval", *EvalConfig.model_fields.keys() - {"suites"}), reason


def inapplicable_settings(config: Config, job: str = "train") -> dict[str, str]:
    """Returns every setting that must stay at its default, with the reason."""
    if job == "train":
        rules = _of_algorithm(config)
    else:
        rules = _of_session() if job == "session" else _of_job(job)
    reasons: dict[str, str] = {}
    for holds, keys, reason in (*rules, *_of_features(config)):
        if holds:
            reasons |= {key: f"{key} {reason}" for key in keys if key not in reasons}
    return reasons


def value_of(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def _is_changed(config: Config, key: str) -> bool:
    section, name = key.split(".")
    default = type(getattr(config, section)).model_fields[name].default
    default = ALGORITHMS[config.algorithm].defaults.get(section, {}).get(name, default)
    return bool(value_of(config, key) != default)


def refused_settings(config: Config, job: str = "train") -> dict[str, str]:
    """Returns the inapplicable settings that differ from their defaults, with the reasons."""
    reasons = inapplicable_settings(config, job)
    refused = {key: reason for key, reason in reasons.items() if _is_changed(config, key)}
    if job == "train" and (kinds := set(config.alerts.stop) - possible_alerts(config)):
        refused["alerts.stop"] = (
            f"alerts.stop has {min(kinds)}, which this run lacks the metrics to raise; "
            "see docs/alerts.md"
        )
    return refused


def possible_alerts(config: Config) -> set[str]:
    """Returns the alerts that the run has the metrics for. Every alert needs sampling."""
    algorithm = ALGORITHMS[config.algorithm]
    watches = config.eval.rewards or any(suite.suite != "reward" for suite in config.eval.suites)
    needs = {
        "reward_hacking": watches,
        "runaway_kl": config.train.kl_coef,
        "logprob_gap": algorithm.estimate,
        "no_signal": not algorithm.has_teacher,
    }
    return {kind for kind in get_args(AlertKind) if algorithm.samples and needs.get(kind, True)}


def idle_settings(config: Config) -> list[str]:
    """Returns the changed settings that have no effect, which a run reports but accepts.

    They are settings that other stages may share, settings that one more change would bring into
    effect, and refused settings that a resumed run must keep.
    """
    algorithm, train = ALGORITHMS[config.algorithm], config.train
    keys = list(refused_settings(config))
    if not algorithm.samples:
        keys += _STEP_SIZE
    if not (algorithm.samples or config.eval.rewards):
        keys += ["rollout.temperature", "eval.temperature", "eval.samples_per_prompt"]
        if train.average != "constant":
            keys.append("rollout.max_new_tokens")
    if algorithm.estimate and train.passes * train.mini_batches == 1:
        keys += [*_CLIPPING, "train.value_clip"]
    if algorithm.estimate and not train.kl_coef:
        keys += ["model.reference", "train.kl_in", "train.kl_estimator"]
    if train.correction == "none":
        keys += ["train.correction_low", "train.correction_high"]
    if train.schedule == "constant":
        keys.append("train.final_rate_share")
    if not config.shaping.overlong_share:
        keys.append("shaping.overlong_penalty")
    return [key for key in dict.fromkeys(keys) if _is_changed(config, key)]
