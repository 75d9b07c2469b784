"""What the launchers have in common."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from quartet import remote_code
from quartet.rpc.credentials import Credentials
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.roles import holds_models
from quartet_coordinator.sizing.workload import Workload


class Handle(Protocol):
    """It controls a service that the run starts, as often as it has to."""

    role: str
    credentials: Credentials
    pid: int | None  # It is set if the service is a child of this process.

    async def start(self) -> str:
        """Starts the service, and returns its address once it listens."""

    async def watch(self) -> None:
        """Raises ServiceDied when the service dies."""

    async def stop(self) -> None:
        """Ends whatever is left of the service's processes."""

    async def release(self) -> None:
        """Frees the resources of a service that will not be started again."""


@dataclass(frozen=True)
class Launched:
    handles: Sequence[Handle]
    # This returns a further rollout replica, or None if there is no room for one.
    add_replica: Callable[[], Awaitable[Handle | None]] | None = None
    max_replicas: int = 0


def names_of(placements: Sequence[Placement]) -> list[str]:
    roles = [placement.role for placement in placements]
    return [
        role if roles.count(role) == 1 else f"{role}-{roles[:index].count(role)}"
        for index, role in enumerate(roles)
    ]


def functions_of(role: str, config: Config) -> list[str]:
    if role == "reward":
        return [r.function for r in config.scorers if r.function and r.needs_reward_service]
    return [config.train.loss] if config.train.loss and role == "trainer" else []


def arguments_of(role: str, workload: Workload) -> list[str]:
    trust = [remote_code.OPTION] if workload.config.model.trust_remote_code else []
    return [*_role_arguments(role, workload), *trust]


def _role_arguments(role: str, workload: Workload) -> list[str]:
    if role == "reward":
        return ["--expect-models"] if holds_models(workload.config, workload.roles) else []
    root = ["--root", workload.config.run.dir]
    return {"trainer": root, "critic": [*root, "--critic"]}.get(role, [])


def gpu_arguments(placement: Placement) -> list[str]:
    spans = placement.role in ("rollout", "reward") and len(placement.gpus) > 1
    return [f"--gpus={len(placement.gpus)}"] if spans else []
