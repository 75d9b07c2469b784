"""Which services a command needs."""

from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config

# `grade` is `quartet eval` on given responses, with no judge to load.
_JOBS: dict[str, set[str]] = {
    "generate": {"rollout"},
    "eval": {"rollout"},
    "score": {"reward"},
    "export": {"trainer"},
    "grade": set(),
}


def scorers_of(config: Config) -> list[RewardConfig]:
    return config.scorers if config.job in ("train", "score", "eval", "grade") else []


def uses_reference(config: Config) -> bool:
    method = ALGORITHMS[config.algorithm].objective
    return method.needs_reference if method else bool(config.train.kl_coef)


def base_is_reference(config: Config) -> bool:
    """Whether the trainer gives the reference's log-probabilities, with its adapter off."""
    model = config.model
    elsewhere = model.reference or config.services.reference
    return bool(model.lora_rank and uses_reference(config) and not elsewhere)


def needed_roles(config: Config) -> set[str]:
    """Named as in `[services]`."""
    scores = any(not (reward.is_custom or reward.judge) for reward in scorers_of(config))
    if config.job in _JOBS:
        return _JOBS[config.job] | ({"reward"} if scores else set())
    algorithm, given = ALGORITHMS[config.algorithm], config.services
    apart = uses_reference(config) and not base_is_reference(config)
    frozen = {"reference": apart, "teacher": algorithm.has_teacher}
    roles = {
        "trainer": True,
        "critic": algorithm.has_critic,
        "rollout": algorithm.samples
        or bool(config.eval.rewards or config.eval.suites or config.colocated_models),
        "reward": scores or any(used and not getattr(given, role) for role, used in frozen.items()),
        **frozen,
    }
    return {role for role, needed in roles.items() if needed}


def holds_models(config: Config) -> bool:
    """Whether a reward service has any."""
    frozen = needed_roles(config) & {"reference", "teacher"}
    return bool(frozen) or any(reward.model for reward in scorers_of(config))
