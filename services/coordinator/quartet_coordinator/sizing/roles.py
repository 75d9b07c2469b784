"""Which services a command needs. Roles are named as in `[services]`."""

from collections.abc import Set

from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.settings.schema import Config

Roles = Set[str]


def scoring_roles(config: Config) -> Roles:
    """Returns `reward` if any scorer runs on Quartet's own reward service."""
    return {"reward" for reward in config.scorers if reward.needs_reward_service}


def reference_roles(config: Config) -> Roles:
    """Returns what a reference model needs. Under LoRA the trainer is its own reference."""
    model, given = config.model, config.services.reference
    if not (model.reference or given) and model.has_adapter:
        return set()
    return {"reference"} if given else {"reference", "reward"}


def uses_reference(config: Config) -> bool:
    objective = ALGORITHMS[config.algorithm].objective
    return objective.needs_reference if objective else bool(config.train.kl_coef)


def training_roles(config: Config) -> Roles:
    algorithm, evaluation = ALGORITHMS[config.algorithm], config.eval
    roles = {"trainer", *scoring_roles(config)}
    if algorithm.has_critic:
        roles.add("critic")
    if algorithm.samples or evaluation.rewards or evaluation.suites or config.colocated_models:
        roles.add("rollout")
    if uses_reference(config):
        roles |= reference_roles(config)
    if algorithm.has_teacher:
        roles |= {"teacher"} if config.services.teacher else {"teacher", "reward"}
    return roles


def reward_models(config: Config, roles: Roles) -> list[str]:
    return [reward.model for reward in config.scorers if reward.model and "reward" in roles]


def holds_models(config: Config, roles: Roles) -> bool:
    """Returns whether a reward service loads any model."""
    return bool(roles & {"reference", "teacher"} or reward_models(config, roles))
