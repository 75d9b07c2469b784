"""Which services to start, and on which GPUs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quartet.errors import InputError
from quartet_coordinator.settings.deployment import ServicesConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.fit import TRAINERS, DeviceAssignment
from quartet_coordinator.sizing.roles import Roles, holds_models


@dataclass(frozen=True)
class Placement(DeviceAssignment):
    gpus: tuple[int, ...] = ()  # These are indices among the visible GPUs.


@dataclass(frozen=True)
class Widths:
    """A width is the number of GPUs that one replica spans."""

    rollout: int = 1
    reward: int = 1

    @classmethod
    def of(cls, config: Config) -> "Widths":
        """Returns the widths that the config sets, with 1 for `auto`."""
        tensor, reward = config.rollout.tensor_parallel, config.placement.reward_gpus
        workers = (1 if tensor == "auto" else tensor) * config.rollout.pipeline_parallel
        return cls(workers, 1 if reward == "auto" else reward)


def roles_to_start(services: ServicesConfig, roles: Roles) -> set[str]:
    return set(roles) - {role for role, _ in services.addresses} - {"reference", "teacher"}


def place(
    config: Config, roles: Roles, gpus: int, widths: Widths | None = None, *, colocate: bool = False
) -> list[Placement]:
    for role, chosen in config.gpus.model_dump(exclude_none=True).items():
        if max(chosen) >= gpus or len(set(chosen)) < len(chosen):
            raise InputError(f"gpus.{role} must name distinct GPUs, of the {gpus} that are visible")
    placements, started = _on_cpu(config), roles_to_start(config.services, roles)
    if gpus:
        placements = _on_gpus(config, roles, gpus, widths or Widths.of(config), colocate)
    return [placement for placement in placements if placement.role in started]


def _on_cpu(config: Config) -> list[Placement]:
    train = config.train
    ranks = train.model_parallel_size if train.ranks == "auto" else train.ranks
    replicas = 1 if config.rollout.replicas == "auto" else config.rollout.replicas
    trainers = [Placement(role, ranks=ranks) for role in TRAINERS]
    return [*trainers, *[Placement("rollout")] * replicas, Placement("reward")]


def _on_gpus(
    config: Config, roles: Roles, gpus: int, widths: Widths, colocate: bool
) -> list[Placement]:
    """Trainers take GPUs from the front and replicas from the back; when too few, they overlap."""
    named, started = config.gpus, roles_to_start(config.services, roles)
    # Each role takes GPUs in multiples of its unit, which is 0 if the role needs none.
    group = config.train.model_parallel_size if started & {*TRAINERS} else 0
    width = widths.rollout if "rollout" in started else 0
    reward_width = widths.reward if "reward" in started and holds_models(config, roles) else 0
    ranks = _requested("trainer", config.train.ranks, 1, group, named.trainer, gpus)
    workers = _requested("rollout", config.rollout.replicas, width, width, named.rollout, gpus)
    _requested("reward", "auto", 1, reward_width, named.reward, gpus)
    _requested("critic", "auto", 1, group, named.critic, gpus)
    claimed = {gpu for chosen in named.model_dump(exclude_none=True).values() for gpu in chosen}
    free = [gpu for gpu in range(gpus) if gpu not in claimed]
    wanted = [0 if named.trainer else ranks or group, 0 if named.rollout else workers or width]
    # Scoring is a forward pass, and takes about an eighth of a step's work.
    reward, scoring = named.reward, _round_down(gpus // 8, reward_width)
    if colocate:
        ranks, workers = ranks or _round_down(gpus, group), workers or _round_down(gpus, width)
        scoring = _round_down(gpus, reward_width)
    elif not reward and reward_width and len(free) >= sum(wanted) + reward_width:
        scoring = min(scoring, _round_down(len(free) - sum(wanted), reward_width))
        kept = len(free) - scoring if group or width else len(free) % reward_width
        reward, free = free[kept:], free[:kept]
    if not (ranks or workers) and width:
        workers = _round_down(len(free) // 2 if wanted[0] else len(free), width)
    ranks = ranks or _round_down(len(free) - (0 if named.rollout else workers), group)
    trainer = named.trainer or _take(ranks, free, range(gpus))
    free, backwards = [gpu for gpu in free if gpu not in trainer], range(gpus)[::-1]
    workers = workers or _round_down(len(free), width)
    rollout = named.rollout or _take(workers, free[::-1], backwards)
    critic = named.critic or trainer
    reward = reward or _take(scoring, rollout[::-1], backwards)
    return [
        Placement("trainer", tuple(trainer), len(trainer)),
        Placement("critic", tuple(critic), len(critic)),
        *_replicas("rollout", rollout, widths.rollout),
        *(_replicas("reward", reward, widths.reward) or [Placement("reward")]),
    ]


def _replicas(role: str, gpus: Sequence[int], width: int) -> list[Placement]:
    return [Placement(role, tuple(gpus[at : at + width])) for at in range(0, len(gpus), width)]


def _round_down(gpus: int, unit: int) -> int:
    """Rounds down to a multiple of `unit`, but not below one unit."""
    return unit and max(unit, gpus // unit * unit)


_COUNTS = {"trainer": "train.ranks", "rollout": "rollout.replicas"}
_UNITS = {
    **dict.fromkeys(TRAINERS, "train.tensor_parallel x train.sequence_parallel"),
    "rollout": "rollout.tensor_parallel x rollout.pipeline_parallel",
    "reward": "placement.reward_gpus",
}


def _requested(
    role: str, setting: int | str, size: int, unit: int, chosen: Sequence[int] | None, gpus: int
) -> int:
    """Returns how many GPUs the config gives the role, or 0 for `auto`. `unit` must divide that."""
    if not unit:
        return 0
    available = len(chosen) if chosen else gpus
    where = f"gpus.{role} names {available} GPUs" if chosen else f"{available} GPUs are visible"
    if unit > available or (chosen and available % unit):
        raise InputError(
            f"{_UNITS[role]} is {unit}, so the {role} needs a multiple of that, but {where}; "
            f"make that product {math.gcd(unit, available)}"
        )
    if isinstance(setting, str):
        return available if chosen else 0
    if setting * size > available or (chosen and setting * size != available):
        raise InputError(
            f"{_COUNTS[role]} is {setting}, which needs {setting * size}, but {where}; "
            f"set it to {_round_down(available, unit) // size}"
        )
    return setting * size


def _take(count: int, free: Sequence[int], others: Sequence[int]) -> list[int]:
    return sorted(list(dict.fromkeys([*free, *others]))[:count])
