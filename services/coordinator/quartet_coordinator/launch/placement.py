"""Which services to start, and on which GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass

from quartet.errors import InputError
from quartet_coordinator.config.schema import Config
from quartet_coordinator.needs import holds_models, needed_roles


@dataclass(frozen=True)
class Placement:
    role: str
    gpus: tuple[int, ...] = ()  # among the visible ones
    ranks: int = 1


def roles_to_start(config: Config) -> set[str]:
    given = {role for role, _ in config.services.addresses}
    return needed_roles(config) - given - {"reference", "teacher"}


def place(config: Config, gpus: int) -> list[Placement]:
    for role, chosen in config.gpus.model_dump(exclude_none=True).items():
        if max(chosen) >= gpus or len(set(chosen)) < len(chosen):
            raise InputError(f"gpus.{role} must name distinct GPUs, of the {gpus} that are visible")
    placements = _on_gpus(config, gpus) if gpus else _on_cpu(config)
    return [placement for placement in placements if placement.role in roles_to_start(config)]


def _on_cpu(config: Config) -> list[Placement]:
    ranks = 1 if config.train.ranks == "auto" else config.train.ranks
    replicas = 1 if config.rollout.replicas == "auto" else config.rollout.replicas
    trainers = [Placement(role, ranks=ranks) for role in ("trainer", "critic")]
    return [*trainers, *[Placement("rollout")] * replicas, Placement("reward")]


def _on_gpus(config: Config, gpus: int) -> list[Placement]:
    """Trainers take GPUs from the front and replicas from the back; when too few, they overlap."""
    plan = config.gpus
    starts = roles_to_start(config)
    trains, samples = bool(starts & {"trainer", "critic"}), "rollout" in starts
    ranks = replicas = None
    if "trainer" in starts:
        ranks = _count("train.ranks", config.train.ranks, plan.trainer, gpus)
    if samples:
        replicas = _count("rollout.replicas", config.rollout.replicas, plan.rollout, gpus)
    claimed = {
        *(plan.trainer or ()),
        *(plan.critic or ()),
        *(plan.rollout or ()),
        *(plan.reward or ()),
    }
    free = [gpu for gpu in range(gpus) if gpu not in claimed]
    wanted = [
        (count or 1) if started and not chosen else 0
        for started, chosen, count in (
            (trains, plan.trainer, ranks),
            (samples, plan.rollout, replicas),
        )
    ]
    reward, needs_gpu = plan.reward, "reward" in starts and holds_models(config)
    if not reward and needs_gpu and len(free) > sum(wanted):
        kept = len(free) - 1 if trains or samples else 0
        reward, free = free[kept:], free[:kept]
    if not ranks:
        ranks = max(1, len(free) - wanted[1] if replicas or not samples else (len(free) + 1) // 2)
    trainer = plan.trainer or _take(ranks, free, range(gpus))
    free = [gpu for gpu in free if not trains or gpu not in trainer]
    rollout = plan.rollout or _take(replicas or len(free) or 1, free, range(gpus)[::-1])
    critic = plan.critic or trainer
    return [
        Placement("trainer", tuple(trainer), len(trainer)),
        Placement("critic", tuple(critic), len(critic)),
        *(Placement("rollout", (gpu,)) for gpu in rollout),
        *(Placement("reward", (gpu,)) for gpu in reward or rollout[-1:] * needs_gpu),
        *([] if reward or needs_gpu else [Placement("reward")]),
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
