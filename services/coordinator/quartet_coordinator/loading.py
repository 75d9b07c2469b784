"""Loading a command's models on its services, with settings under which they fit there."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from quartet.errors import InputError
from quartet.precision import bfloat16_refusal, has_bfloat16
from quartet.rpc.peer import Peer
from quartet.v1.info_pb2 import DescribeResponse
from quartet_coordinator.clients.pool import Pool
from quartet_coordinator.clients.reference import ReferenceClient, load_reference
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.samplers import Samplers
from quartet_coordinator.clients.score_hosts import GrpcHost, ScoreHost
from quartet_coordinator.clients.scoring import PatientHost, PooledHost
from quartet_coordinator.clients.trainer import TrainerClient, load_request
from quartet_coordinator.config.rewards import Reward
from quartet_coordinator.launch.cluster import Cluster
from quartet_coordinator.launch.placement import team_size
from quartet_coordinator.run.code import code_digests, require_unchanged
from quartet_coordinator.sizing import hardware
from quartet_coordinator.sizing.choice import refusal
from quartet_coordinator.sizing.demand import Demand
from quartet_coordinator.sizing.fit import Fit, Seat, fit
from quartet_coordinator.turns import Turn


def _seat(role: str, about: DescribeResponse) -> Seat:
    # NVML has a prefix that torch leaves out.
    gpus = [device.gpu for device in about.ranks] or [gpu.uuid for gpu in about.gpus]
    return Seat(role, [gpu.removeprefix("GPU-") for gpu in gpus if gpu], len(about.ranks) or 1)


def _hardware(about: DescribeResponse) -> hardware.Hardware:
    if not (about.gpus and _seat("", about).gpus):
        return hardware.cpu(about.host_memory)
    return hardware.smallest_gpu(about.gpus, about.host_memory, about.versions)


def _with_precision(demand: Demand, cluster: Cluster) -> Demand:
    """If any GPU that holds a model lacks bfloat16, all services are told one other precision."""
    holders = (s for s in cluster.services if s.role != "reward" or demand.frozen)
    gpus = (gpu for service in holders if service.about for gpu in service.about.gpus)
    older = next((gpu for gpu in gpus if not has_bfloat16(gpu.compute_capability)), None)
    config = demand.config
    if older is not None and config.model.precision == "bfloat16":
        raise InputError(bfloat16_refusal(older.name))
    if older is None or config.model.precision != "auto":
        return demand
    model = config.model.model_copy(update={"precision": demand.precision_without_bfloat16})
    return replace(demand, config=config.model_copy(update={"model": model}))


class Loader:
    """Each method gives a pool, which loads once it is opened."""

    def __init__(self, demand: Demand, cluster: Cluster) -> None:
        demand = _with_precision(demand, cluster)
        self._demand, self._cluster, self._config = demand, cluster, demand.config
        self._code = code_digests(self._config)
        trainers = [s.about for s in cluster.in_role("trainer") if s.about]
        self.sleeps = bool(trainers) and fit(demand, self._seats(), _hardware(trainers[0])).sleeps
        self.sleeps &= "rollout" in demand.shapes
        # Settled for the run, since an engine has to know from its start.
        placement = self._config.placement.model_copy(update={"sleep": self.sleeps})
        self._demand = replace(
            demand, config=self._config.model_copy(update={"placement": placement})
        )

    def _seats(self, but: str = "") -> list[Seat]:
        """Those of services that are lost stay taken."""
        services = (s for s in self._cluster.services if s.role != but and not s.ending)
        seats = [_seat(service.role, service.about) for service in services if service.about]
        return [seat for seat in seats if seat.role != "reward" or self._demand.frozen]

    @property
    def replicas_have_neighbours(self) -> bool:
        seats = self._seats()
        return any(a.meets(b) for a in seats if a.role == "rollout" for b in seats)

    def meets_trainers(self, peer: Peer) -> bool:
        """On CPUs, all count as one device."""
        own = _seat(peer.role, self._cluster.about(peer))
        trainers = [seat for seat in self._seats() if seat.role in ("trainer", "critic")]
        return any(own.meets(seat) or not (own.gpus or seat.gpus) for seat in trainers)

    def _fit(self, peer: Peer) -> Fit:
        about, seats = self._cluster.about(peer), self._seats()
        if peer.role == "rollout":
            own = _seat(peer.role, about)
            seats = [
                *self._seats(but="rollout"),
                *(s for s in seats if s.role == "rollout" and s.meets(own)),
            ]
            seats += [] if own.gpus else [own]
        found, device = fit(self._demand, seats, _hardware(about)), _hardware(about)
        if peer.role in found.impossible(device):
            raise InputError(
                f"at {peer.address}, {refusal(peer.role, found, device)}; see `quartet plan`"
            )
        return found

    def trainer(self, role: str, outputs: Sequence[str], turn: Turn) -> Pool[TrainerClient]:
        async def load(peer: Peer) -> TrainerClient:
            require_unchanged(self._code, self._config.train.loss)
            ranks, team = len(self._cluster.about(peer).ranks) or 1, team_size(self._config)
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

    def samplers(self, max_length: int, turn: Turn = contextlib.nullcontext) -> Samplers:
        async def load(peer: Peer) -> RolloutClient:
            replica, gpus = RolloutClient(peer), len(self._cluster.about(peer).gpus)
            await replica.load(self._config, max_length, self._fit(peer), gpus)
            return replica

        on_gpus = any(seat.gpus for seat in self._seats() if seat.role == "rollout")
        exact = not (on_gpus or self._config.rollout.max_staleness)
        return Samplers(Pool(self._cluster, "rollout", load, turn), turn, exact=exact)

    def frozen(self, role: str, turn: Turn) -> ReferenceClient:
        config = self._config
        load = partial(load_reference, getattr(config.model, role) or config.model.name, config)
        pool = Pool(self._cluster, role if self._cluster.in_role(role) else "reward", load, turn)
        return ReferenceClient(pool, config.rollout.temperature)

    def score_host(self, reward: Reward, turn: Turn = contextlib.nullcontext) -> ScoreHost:
        async def load(peer: Peer) -> GrpcHost:
            require_unchanged(self._code, reward.function)
            await (host := GrpcHost(reward, peer)).load(self._config)
            return host

        if reward.is_custom:
            return PatientHost(self._cluster.custom[reward], self._config.services.patience)
        return PooledHost(
            Pool(self._cluster, "reward", load, turn if reward.model else contextlib.nullcontext)
        )
