"""Which services to start, and on which GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass

from quartet.errors import InputError
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.config.schema import Config


@dataclass(frozen=True)
class Placement:
    role: str
    gpus: tuple[int, ...] = ()  # among the visible ones
    ranks: int = 1


def needs_reward_service(config: Config) -> bool:
    given = config.services
    return bool(
        any(not reward.is_custom for reward in config.rewards)
        or (config.train.kl_coef and not given.reference)
        or (config.model.teacher and not given.teacher)
    )


def place(config: Config, gpus: int) -> list[Placement]:
    given = config.services
    needed = {
        "trainer": not given.trainer,
        "critic": ALGORITHMS[config.algorithm].has_critic and not given.critic,
        "rollout": not given.rollout,
        "reward": not given.reward and needs_reward_service(config),
    }
    for role, chosen in config.gpus.model_dump(exclude_none=True).items():
        if max(chosen) >= gpus or len(set(chosen)) < len(chosen):
            raise InputError(f"gpus.{role} must name distinct GPUs, of the {gpus} that are visible")
    placements = _on_gpus(config, gpus) if gpus else _on_cpu(config)
    return [placement for placement in placements if needed[placement.role]]


def _on_cpu(config: Config) -> list[Placement]:
    ranks = 1 if config.train.ranks == "auto" else config.train.ranks
    replicas = 1 if config.rollout.replicas == "auto" else config.rollout.replicas
    trainers = [Placement(role, ranks=ranks) for role in ("trainer", "critic")]
    return [*trainers, *[Placement("rollout")] * replicas, Placement("reward")]


def _on_gpus(config: Config, gpus: int) -> list[Placement]:
    """Trainers take GPUs from the front and replicas from the back; when too few, they overlap."""
    plan = config.gpus
    ranks = _count("train.ranks", config.train.ranks, plan.trainer, gpus)
    replicas = _count("rollout.replicas", config.rollout.replicas, plan.rollout, gpus)
    claimed = {
        *(plan.trainer or ()),
        *(plan.critic or ()),
        *(plan.rollout or ()),
        *(plan.reward or ()),
    }
    free = [gpu for gpu in range(gpus) if gpu not in claimed]
    wanted = [
        0 if chosen else count or 1
        for chosen, count in ((plan.trainer, ranks), (plan.rollout, replicas))
    ]

    reward = plan.reward
    holds_models = config.needs_frozen_models
    if not reward and holds_models and len(free) > sum(wanted):
        reward = [free.pop()]
    ranks = ranks or max(1, len(free) - wanted[1] if replicas else (len(free) + 1) // 2)
    trainer = plan.trainer or _take(ranks, free, range(gpus))
    free = [gpu for gpu in free if gpu not in trainer]
    rollout = plan.rollout or _take(replicas or len(free) or 1, free, range(gpus)[::-1])
    critic = plan.critic or trainer
    return [
        Placement("trainer", tuple(trainer), len(trainer)),
        Placement("critic", tuple(critic), len(critic)),
        *(Placement("rollout", (gpu,)) for gpu in rollout),
        *(Placement("reward", (gpu,)) for gpu in reward or rollout[-1:] * holds_models),
        *([] if reward or holds_models else [Placement("reward")]),
    ]


def _count(key: str, setting: int | str, chosen: Sequence[int] | None, gpus: int) -> int | None:
    if isinstance(setting, str):
        return len(chosen) if chosen else None
    if setting > gpus or (chosen and setting != len(chosen)):
        have = f"[gpus] names {len(chosen)}" if chosen else f"{gpus} are visible"
        raise InputError(f"{key} is {setting}, which needs as many GPUs, but {have}")
    return setting


def _take(count: int, free: Sequence[int], others: Sequence[int]) -> list[int]:
    return sorted(list(dict.fromkeys([*free, *others]))[:count])
