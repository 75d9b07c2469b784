"""The settings that say where a run's services are. None changes what it computes."""

from typing import Annotated, Literal

from pydantic import Field

from quartet_coordinator.settings.section import Amount, Auto, Count, Gpus, Section, Text

ROLES = ("trainer", "critic", "rollout", "reward", "reference", "teacher")


class WeightsConfig(Section):
    transport: Literal["auto", "collective", "shared", "stream"] = "auto"
    """How weights reach the replicas. `auto` is `shared` memory on one device, a `collective`
    broadcast where possible, and otherwise a gRPC `stream`.
    """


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
    """Seconds to wait at the start for a service, or a server in `[[rewards]]`, to come up."""
    queue: bool = False
    """Wait for a trainer or replica that another run holds, in the order of `run.priority`."""
    silence: Annotated[float, Field(ge=1)] = 6.0
    """Seconds without a reply before a replica counts as lost. A trainer gets ten times as long."""
    patience: Amount = 1800.0
    """Seconds to wait during a run for a replacement, when all services of a role are lost."""
    restarts: Annotated[int, Field(ge=0)] = 3
    """How many times in a row a service may fail while the run makes no progress."""

    def silence_of(self, role: str) -> float:
        """Losing a trainer costs the steps since the last checkpoint, so it gets longer."""
        return self.silence * (10 if role in ("trainer", "critic") else 1)

    @property
    def addresses(self) -> list[tuple[str, str]]:
        """Returns a pair of role and address for each service."""
        given = self.model_dump(exclude_none=True, include=set(ROLES))
        return [
            (role, address)
            for role, addresses in given.items()
            for address in (addresses if isinstance(addresses, list) else [addresses])
        ]


class RayConfig(Section):
    """With an `address`, the services that the run starts are placed on a Ray cluster."""

    address: Text | None = None
    """`HOST:PORT` of the cluster's head node, or `auto` when running on one of its nodes."""
    gpus: Count | Auto = "auto"
    """GPUs to use. `auto` is what `train.ranks` and `rollout.replicas` need, or all free GPUs."""
    max_replicas: Count | None = None
    """Autoscale up to this many rollout replicas while the trainer waits, and remove idle ones."""
    pools: dict[Literal["trainer", "critic", "rollout", "reward"], Text] = {}
    """For a role, a custom Ray resource that its nodes must have."""


class PlacementConfig(Section):
    """How the services that the run starts share GPUs."""

    colocate: bool | Auto = "auto"
    """Put every role on all GPUs. `auto` does so if separate GPUs for each would be too few."""
    sleep: bool | Auto = "auto"
    """Swap the sampler and trainer in and out of GPU memory. `auto` does so if both do not fit."""
    reward_gpus: Count | Auto = "auto"
    """The GPUs of one reward replica. `auto` is the fewest that hold its models."""


class GpusConfig(Section):
    """These keys place the services that the run starts, by index among visible or Ray GPUs."""

    trainer: Gpus | None = None
    """The trainer's GPUs, one per rank."""
    critic: Gpus | None = None
    """The critic's GPUs, one per rank. By default the trainer's."""
    rollout: Gpus | None = None
    """The rollout replicas' GPUs: those of the first replica, then of the second, and so on."""
    reward: Gpus | None = None
    """The reward replicas' GPUs, replica by replica. Each holds the scorers and the reference."""
