"""The settings that say where a run's services are. None changes what it computes."""

from typing import Annotated, Literal

from pydantic import Field

from quartet_coordinator.settings.section import Amount, Auto, Count, Gpus, Section, Text

ROLES = ("trainer", "critic", "rollout", "reward", "reference", "teacher")


class WeightsConfig(Section):
    transport: Literal["auto", "collective", "shared", "stream"] = "auto"
    """`auto` shares memory on one device, broadcasts where it can, and else streams over gRPC."""


class ServicesConfig(Section):
    """`HOST:PORT` of services that are already running. Those left out are started by the run."""

    rollout: list[str] = []
    """Rollout replicas. In any list here, a name with several IP addresses stands for them all."""
    trainer: Text | None = None
    """The policy's trainer."""
    critic: Text | None = None
    """The critic's trainer."""
    reward: list[str] = []
    """Reward replicas."""
    reference: list[str] = []
    """Reward services that hold the reference model. By default those of `reward`."""
    teacher: list[str] = []
    """Reward services that hold the teacher. By default those of `reward`."""
    wait: Amount = 60.0
    """Seconds to wait at the start for a service, or one of `[[rewards]]`, to come up."""
    queue: bool = False
    """Wait for a trainer or replica that another run holds, in the order of `run.priority`."""
    silence: Annotated[float, Field(ge=1)] = 6.0
    """Seconds of silence after which a replica is lost. A trainer gets ten times that."""
    patience: Amount = 1800.0
    """Seconds to wait during a run while a role has no service left."""
    restarts: Annotated[int, Field(ge=0)] = 3
    """How often in a row a service may fail without the run getting any further."""

    def silence_of(self, role: str) -> float:
        """Losing a trainer costs the steps since the last checkpoint, so it gets longer."""
        return self.silence * (10 if role in ("trainer", "critic") else 1)

    @property
    def addresses(self) -> list[tuple[str, str]]:
        """Each with its role."""
        given = self.model_dump(exclude_none=True, include=set(ROLES))
        return [
            (role, address)
            for role, addresses in given.items()
            for address in (addresses if isinstance(addresses, list) else [addresses])
        ]


class RayConfig(Section):
    """With an `address`, the services that the run starts are placed on a Ray cluster."""

    address: Text | None = None
    """`HOST:PORT` of the cluster's head, or `auto` on one of its nodes."""
    gpus: Count | Auto = "auto"
    """GPUs to take. `auto` is what `train.ranks` and `rollout.replicas` need, or else all free."""
    max_replicas: Count | None = None
    """Add rollout replicas, up to so many, while the trainer waits; and remove idle ones again."""
    pools: dict[Literal["trainer", "critic", "rollout", "reward"], Text] = {}
    """For a role, a custom Ray resource that its nodes must have."""


class PlacementConfig(Section):
    """How the services that the run starts share GPUs."""

    colocate: bool | Auto = "auto"
    """Put every role on all GPUs. `auto` does so if a pool for each would be too small."""
    sleep: bool | Auto = "auto"
    """Let sampling and training take turns in a GPU's memory. `auto` does so if both do not fit."""
    reward_gpus: Count | Auto = "auto"
    """The GPUs of one reward replica. `auto` is the fewest that hold its models."""


class GpusConfig(Section):
    """GPUs for the services that the run starts, numbered among the visible ones, or Ray's."""

    trainer: Gpus | None = None
    """One per rank."""
    critic: Gpus | None = None
    """One per rank. By default the trainer's."""
    rollout: Gpus | None = None
    """Those of each replica in turn."""
    reward: Gpus | None = None
    """Likewise. Each reward replica has the scorers and the reference."""
