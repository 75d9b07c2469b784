"""Loading a command's models on its services, with settings under which they fit there."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from quartet.client.colocation import PhaseGuard
from quartet.client.pool import Pool
from quartet.client.reference import ReferenceClient, load_reference
from quartet.client.rollout import RolloutClient
from quartet.client.sampler import Sampler
from quartet.client.trainer import TrainerClient, load_request
from quartet.errors import InputError
from quartet.precision import bfloat16_refusal, has_bfloat16
from quartet.rpc.peer import Peer
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.cluster.cluster import Cluster
from quartet_coordinator.scoring.grpc import GrpcBackend, ScorerBackend
from quartet_coordinator.scoring.scorers import PooledBackend, ReconnectingBackend
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.sizing import hardware
from quartet_coordinator.sizing.choice import refusal
from quartet_coordinator.sizing.fit import DeviceAssignment, MemoryPlan, fit
from quartet_coordinator.sizing.placement import model_parallel_size
from quartet_coordinator.sizing.workload import Workload
from quartet_coordinator.storage.code import code_digests, require_unchanged


def _seat(role: str, about: DescribeResponse) -> DeviceAssignment:
    # NVML has a prefix that torch leaves out.
    gpus = [device.gpu for device in about.ranks] or [gpu.uuid for gpu in about.gpus]
    return DeviceAssignment(
        role, [gpu.removeprefix("GPU-") for gpu in gpus if gpu], len(about.ranks) or 1
    )


def _hardware(about: DescribeResponse) -> hardware.Hardware:
    if not (about.gpus and _seat("", about).gpus):
        return hardware.cpu(about.host_memory)
    return hardware.smallest_gpu(about.gpus, about.host_memory, about.versions)


def _with_precision(workload: Workload, cluster: Cluster) -> Workload:
    """If any GPU that holds a model lacks bfloat16, all services are told one other precision."""
    holders = (s for s in cluster.services if s.role != "reward" or workload.frozen)
    gpus = (gpu for service in holders if service.about for gpu in service.about.gpus)
    older = next((gpu for gpu in gpus if not has_bfloat16(gpu.compute_capability)), None)
    config = workload.config
    if older is not None and config.model.precision == "bfloat16":
        raise InputError(bfloat16_refusal(older.name))
    if older is None or config.model.precision != "auto":
        return workload
    model = config.model.model_copy(update={"precision": workload.precision_without_bfloat16})
    return replace(workload, config=config.model_copy(update={"model": model}))


class Loader:
    """Each method gives a pool, which loads once it is opened."""

    def __init__(self, workload: Workload, cluster: Cluster) -> None:
        workload = _with_precision(workload, cluster)
        self._workload, self._cluster, self._config = workload, cluster, workload.config
        self._code = code_digests(self._config)
        trainers = [s.about for s in cluster.in_role("trainer") if s.about]
        self.sleeps = bool(trainers) and fit(workload, self._seats(), _hardware(trainers[0])).sleeps
        self.sleeps &= "rollout" in workload.shapes
        # Settled for the run, since an engine has to know from its start.
        placement = self._config.placement.model_copy(update={"sleep": self.sleeps})
        self._workload = replace(
            workload, config=self._config.model_copy(update={"placement": placement})
        )

    def _seats(self, but: str = "") -> list[DeviceAssignment]:
        """Those of services that are lost stay taken."""
        services = (s for s in self._cluster.services if s.role != but and not s.ending)
        seats = [_seat(service.role, service.about) for service in services if service.about]
        return [seat for seat in seats if seat.role != "reward" or self._workload.frozen]

    @property
    def replicas_have_neighbours(self) -> bool:
        seats = self._seats()
        return any(a.meets(b) for a in seats if a.role == "rollout" for b in seats)

    def meets_trainers(self, peer: Peer) -> bool:
        """On CPUs, all count as one device."""
        own = _seat(peer.role, self._cluster.about(peer))
        trainers = [seat for seat in self._seats() if seat.role in ("trainer", "critic")]
        return any(own.meets(seat) or not (own.gpus or seat.gpus) for seat in trainers)

    def _fit(self, peer: Peer) -> MemoryPlan:
        about, seats = self._cluster.about(peer), self._seats()
        if peer.role == "rollout":
            own = _seat(peer.role, about)
            seats = [
                *self._seats(but="rollout"),
                *(s for s in seats if s.role == "rollout" and s.meets(own)),
            ]
            seats += [] if own.gpus else [own]
        found, device = fit(self._workload, seats, _hardware(about)), _hardware(about)
        if peer.role in found.impossible(device):
            raise InputError(
                f"at {peer.address}, {refusal(peer.role, found, device)}; see `quartet plan`"
            )
        return found

    def trainer(self, role: str, outputs: Sequence[str], turn: PhaseGuard) -> Pool[TrainerClient]:
        async def load(peer: Peer) -> TrainerClient:
            require_unchanged(self._code, self._config.train.loss)
            ranks, team = (
                len(self._cluster.about(peer).ranks) or 1,
                model_parallel_size(self._config),
            )
            if ranks % team:
                raise InputError(
                    f"{peer} has {ranks} ranks, which train.tensor_parallel x "
                    f"train.sequence_parallel = {team} does not divide; "
                    f"start {-(-ranks // team) * team}"
                )
            client = TrainerClient(peer, await load_request(peer, self._config, outputs), turn)
            client.lay_out(self._fit(peer).trainers[role])
            await client.load()
            return client

        return Pool(self._cluster, role, load, turn)

    def sampler(self, max_length: int, turn: PhaseGuard = contextlib.nullcontext) -> Sampler:
        async def load(peer: Peer) -> RolloutClient:
            replica, gpus = RolloutClient(peer), len(self._cluster.about(peer).gpus)
            await replica.load(self._config, max_length, self._fit(peer), gpus)
            return replica

        on_gpus = any(seat.gpus for seat in self._seats() if seat.role == "rollout")
        exact = not (on_gpus or self._config.rollout.max_staleness)
        return Sampler(Pool(self._cluster, "rollout", load, turn), turn, exact=exact)

    def frozen(self, role: str, turn: PhaseGuard) -> ReferenceClient:
        config = self._config
        load = partial(load_reference, getattr(config.model, role) or config.model.name, config)
        pool = Pool(self._cluster, role if self._cluster.in_role(role) else "reward", load, turn)
        return ReferenceClient(pool, config.rollout.temperature)

    def score_host(
        self, reward: RewardConfig, turn: PhaseGuard = contextlib.nullcontext
    ) -> ScorerBackend:
        async def load(peer: Peer) -> GrpcBackend:
            require_unchanged(self._code, reward.function)
            await (host := GrpcBackend(reward, peer)).load(self._config)
            return host

        if reward.is_custom:
            return ReconnectingBackend(self._cluster.custom[reward], self._config.services.patience)
        return PooledBackend(
            Pool(self._cluster, "reward", load, turn if reward.model else contextlib.nullcontext)
        )
