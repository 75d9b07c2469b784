"""Which services to start, and on which GPUs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quartet.errors import InputError
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.roles import Roles, holds_models


@dataclass(frozen=True)
class Placement:
    role: str
    gpus: tuple[int, ...] = ()  # among the visible ones
    ranks: int = 1


@dataclass(frozen=True)
class Widths:
    """The GPUs of one replica."""

    rollout: int = 1
    reward: int = 1

    @classmethod
    def of(cls, config: Config) -> "Widths":
        """As the config has them, with 1 for `auto`."""
        tensor, reward = config.rollout.tensor_parallel, config.placement.reward_gpus
        workers = (1 if tensor == "auto" else tensor) * config.rollout.pipeline_parallel
        return cls(workers, 1 if reward == "auto" else reward)


def model_parallel_size(config: Config) -> int:
    return config.train.tensor_parallel * config.train.sequence_parallel


def roles_to_start(config: Config, roles: Roles) -> set[str]:
    given = {role for role, _ in config.services.addresses}
    return set(roles) - given - {"reference", "teacher"}


def place(
    config: Config, roles: Roles, gpus: int, widths: Widths | None = None, *, colocate: bool = False
) -> list[Placement]:
    for role, chosen in config.gpus.model_dump(exclude_none=True).items():
        if max(chosen) >= gpus or len(set(chosen)) < len(chosen):
            raise InputError(f"gpus.{role} must name distinct GPUs, of the {gpus} that are visible")
    placements = _on_cpu(config)
    if gpus:
        placements = _on_gpus(config, roles, gpus, widths or Widths.of(config), colocate)
    return [
        placement for placement in placements if placement.role in roles_to_start(config, roles)
    ]


def _on_cpu(config: Config) -> list[Placement]:
    ranks = model_parallel_size(config) if config.train.ranks == "auto" else config.train.ranks
    replicas = 1 if config.rollout.replicas == "auto" else config.rollout.replicas
    trainers = [Placement(role, ranks=ranks) for role in ("trainer", "critic")]
    return [*trainers, *[Placement("rollout")] * replicas, Placement("reward")]


def _on_gpus(
    config: Config, roles: Roles, gpus: int, widths: Widths, colocate: bool
) -> list[Placement]:
    """Trainers take GPUs from the front and replicas from the back; when too few, they overlap."""
    assigned, started = config.gpus, roles_to_start(config, roles)
    needs_gpu = "reward" in started and holds_models(config, roles)
    group_size = model_parallel_size(config) * bool(started & {"trainer", "critic"})
    width, reward_width = widths.rollout * ("rollout" in started), widths.reward * needs_gpu
    ranks = _requested_gpus("trainer", config.train.ranks, 1, group_size, assigned.trainer, gpus)
    workers = _requested_gpus(
        "rollout", config.rollout.replicas, width, width, assigned.rollout, gpus
    )
    _requested_gpus("reward", "auto", 1, reward_width, assigned.reward, gpus)
    _requested_gpus("critic", "auto", 1, group_size, assigned.critic, gpus)
    claimed = {gpu for chosen in assigned.model_dump(exclude_none=True).values() for gpu in chosen}
    free = [gpu for gpu in range(gpus) if gpu not in claimed]
    wanted = [
        0 if assigned.trainer else ranks or group_size,
        0 if assigned.rollout else workers or width,
    ]
    # Scoring is a forward pass, and takes about an eighth of a step's work.
    reward, scoring = assigned.reward, _round_down(gpus // 8, reward_width)
    if colocate:
        ranks, workers = ranks or _round_down(gpus, group_size), workers or _round_down(gpus, width)
        scoring = _round_down(gpus, reward_width)
    elif not reward and needs_gpu and len(free) >= sum(wanted) + reward_width:
        scoring = min(scoring, _round_down(len(free) - sum(wanted), reward_width))
        kept = len(free) - scoring if group_size or width else len(free) % reward_width
        reward, free = free[kept:], free[:kept]
    if not (ranks or workers) and width:
        workers = _round_down(len(free) - (len(free) + 1) // 2 * bool(wanted[0]), width)
    ranks = ranks or _round_down(len(free) - (0 if assigned.rollout else workers), group_size)
    trainer = assigned.trainer or _take(ranks, free, range(gpus))
    free = [gpu for gpu in free if gpu not in trainer]
    rollout = assigned.rollout or _take(
        workers or _round_down(len(free), width), free[::-1], range(gpus)[::-1]
    )
    critic = assigned.critic or trainer
    reward = reward or _take(scoring, rollout[::-1], range(gpus)[::-1])
    return [
        Placement("trainer", tuple(trainer), len(trainer)),
        Placement("critic", tuple(critic), len(critic)),
        *_replicas("rollout", rollout, widths.rollout),
        *(_replicas("reward", reward, widths.reward) or [Placement("reward")]),
    ]


def _replicas(role: str, gpus: Sequence[int], width: int) -> list[Placement]:
    return [Placement(role, tuple(gpus[at : at + width])) for at in range(0, len(gpus), width)]


def _round_down(gpus: int, unit: int) -> int:
    """The most of them that make whole units, and at least one unit."""
    return unit and max(unit, gpus // unit * unit)


_COUNTS = {"trainer": "train.ranks", "rollout": "rollout.replicas"}
_UNITS = {
    "trainer": "train.tensor_parallel x train.sequence_parallel",
    "critic": "train.tensor_parallel x train.sequence_parallel",
    "rollout": "rollout.tensor_parallel x rollout.pipeline_parallel",
    "reward": "placement.reward_gpus",
}


def _requested_gpus(
    role: str,
    setting: int | str,
    gpus_each: int,
    unit: int,
    chosen: Sequence[int] | None,
    gpus: int,
) -> int:
    """The role's GPUs, or 0 if that is left open. They come in multiples of `unit`."""
    if not unit:
        return 0
    have = len(chosen) if chosen else gpus
    where = f"gpus.{role} names {have} GPUs" if chosen else f"{have} GPUs are visible"
    if unit > have or (chosen and have % unit):
        raise InputError(
            f"{_UNITS[role]} is {unit}, so the {role} needs a multiple of that, but {where}; "
            f"make that product {math.gcd(unit, have)}"
        )
    if isinstance(setting, str):
        return have if chosen else 0
    if setting * gpus_each > have or (chosen and setting * gpus_each != have):
        raise InputError(
            f"{_COUNTS[role]} is {setting}, which needs {setting * gpus_each}, but {where}; "
            f"set it to {_round_down(have, unit) // gpus_each}"
        )
    return setting * gpus_each


def _take(count: int, free: Sequence[int], others: Sequence[int]) -> list[int]:
    return sorted(list(dict.fromkeys([*free, *others]))[:count])
