"""What the launchers have in common."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from quartet.rpc.credentials import Credentials
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.roles import holds_models
from quartet_coordinator.sizing.workload import Workload


class Handle(Protocol):
    """A service that the run starts, as often as it has to."""

    role: str
    credentials: Credentials
    pid: int | None  # if it is this process's child

    async def start(self) -> str:
        """Its address, once it listens."""

    async def watch(self) -> None:
        """Raises ServiceDied when it has."""

    async def stop(self) -> None:
        """Ends whatever is left of it."""

    async def release(self) -> None:
        """It will not be started again."""


@dataclass(frozen=True)
class Launched:
    handles: Sequence[Handle]
    # A further rollout replica, if there is room for one.
    add_replica: Callable[[], Awaitable[Handle | None]] | None = None


def names_of(placements: Sequence[Placement]) -> list[str]:
    roles = [placement.role for placement in placements]
    return [
        role if roles.count(role) == 1 else f"{role}-{roles[:index].count(role)}"
        for index, role in enumerate(roles)
    ]


def functions_of(role: str, config: Config) -> list[str]:
    if role == "reward":
        return [reward.function for reward in config.scorers if reward.function]
    return [config.train.loss] if config.train.loss and role == "trainer" else []


def arguments_of(role: str, workload: Workload) -> list[str]:
    if role == "reward":
        return ["--expect-models"] if holds_models(workload.config, workload.roles) else []
    root = ["--root", workload.config.run.dir]
    return {"trainer": root, "critic": [*root, "--critic"]}.get(role, [])


def gpu_arguments(placement: Placement) -> list[str]:
    spans = placement.role in ("rollout", "reward") and len(placement.gpus) > 1
    return [f"--gpus={len(placement.gpus)}"] * spans
