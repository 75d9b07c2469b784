"""What the launchers have in common."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from quartet.rpc.credentials import Credentials
from quartet_coordinator.config.schema import Config
from quartet_coordinator.launch.placement import Placement
from quartet_coordinator.needs import holds_models, scorers_of

START_SECONDS = 600


@dataclass(frozen=True)
class Member:
    role: str
    address: str
    credentials: Credentials
    pid: int | None = None  # if it is this process's child


@dataclass(frozen=True)
class Launched:
    members: Sequence[Member]
    check_alive: Callable[[], Awaitable[None]]  # raises if one has died


def names_of(placements: Sequence[Placement]) -> list[str]:
    roles = [placement.role for placement in placements]
    return [
        role if roles.count(role) == 1 else f"{role}-{roles[:index].count(role)}"
        for index, role in enumerate(roles)
    ]


def functions_of(role: str, config: Config) -> list[str]:
    if role == "reward":
        return [reward.function for reward in scorers_of(config) if reward.function]
    return [config.train.loss] if config.train.loss and role == "trainer" else []


def arguments_of(role: str, config: Config) -> list[str]:
    if role == "reward":
        return ["--expect-models"] * holds_models(config)
    return (
        [] if role == "rollout" else ["--root", config.run.dir, *["--critic"] * (role == "critic")]
    )
