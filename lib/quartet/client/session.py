"""A session: the clients of all of a command's services, loaded and joined to each other.

The built-in methods, the batch commands and `quartet.connect` all run on one.
"""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Sequence, Set
from functools import partial
from typing import Any, Protocol, TypeVar

from quartet.client.colocation import Colocation, Phase
from quartet.client.pool import Membership, Pool
from quartet.client.reference import LoadedReference, ReferenceClient, load_reference
from quartet.client.rollout import RolloutClient
from quartet.client.sampler import Sampler
from quartet.client.trainer import TrainerClient
from quartet.client.weight_sync import SyncSettings, WeightSync
from quartet.concurrency import together
from quartet.rpc.peer import Peer, ServiceError
from quartet.v1 import reward_pb2, rollout_pb2, trainer_pb2
from quartet.v1.reward_pb2_grpc import ScorerRegistryServiceStub

T = TypeVar("T")


class LoadPlan(Protocol):
    """It says what each service loads, and which services share devices."""

    roles: Set[str]
    sync: SyncSettings
    sleeps: bool  # whether services on the same devices have to sleep for each other
    exact: bool  # as in `Sampler`
    replicas_share_gpus: bool

    def shares_trainers_device(self, peer: Peer) -> bool: ...

    async def trainer_request(self, peer: Peer) -> trainer_pb2.TrainerServiceLoadRequest: ...

    async def rollout_requests(
        self, peer: Peer
    ) -> Sequence[rollout_pb2.RolloutServiceLoadRequest]: ...

    async def frozen_request(self, role: str, peer: Peer) -> reward_pb2.LoadReferenceRequest: ...


class Session:
    def __init__(self, membership: Membership, plan: LoadPlan) -> None:
        self._membership, self._plan = membership, plan
        colocation = Colocation(self._clear_for if plan.sleeps else None)
        self._sampling = colocation.guard(Phase.SAMPLING)
        self._training = colocation.guard(Phase.TRAINING)
        self._trainer_pools = {
            role: Pool(membership, role, self._load_trainer, self._training)
            for role in ("trainer", "critic")
            if role in plan.roles
        }
        self._function_pools: list[Pool[Any]] = []
        self._model_pools: list[Pool[Any]] = []
        self.trainers: dict[str, TrainerClient] = {}  # by role, as of `reconnect_trainers`
        replicas = Pool(membership, "rollout", self._load_replica, self._sampling)
        self.weights = WeightSync(replicas, plan.sync, colocation.guard(Phase.SYNC))
        catch_up = self.weights.catch_up if self._trainer_pools else None
        self.sampler = Sampler(replicas, self._sampling, catch_up, exact=plan.exact)
        self.reference, self.teacher = map(self._frozen_model, ("reference", "teacher"))

    async def _load_trainer(self, peer: Peer) -> TrainerClient:
        trainer = TrainerClient(peer, await self._plan.trainer_request(peer), self._training)
        await trainer.load()
        return trainer

    async def _load_replica(self, peer: Peer) -> RolloutClient:
        replica = RolloutClient(peer)
        await replica.load(*await self._plan.rollout_requests(peer))
        if not self._trainer_pools:
            # No weights will be sent, so those that it loaded are the policy's.
            replica.version = 0
        return replica

    def _frozen_model(self, role: str) -> ReferenceClient | None:
        async def load(peer: Peer) -> LoadedReference:
            return await load_reference(peer, await self._plan.frozen_request(role, peer))

        if role not in self._plan.roles:
            return None
        host = role if self._membership.size(role) else "reward"
        return ReferenceClient(Pool(self._membership, host, load, self._sampling))

    def scorer_pool(self, load: Callable[[Peer], Awaitable[T]], *, has_model: bool) -> Pool[T]:
        """Adds a scorer to those that `open` loads on each reward service."""
        guard = self._sampling if has_model else contextlib.nullcontext
        pool = Pool(self._membership, "reward", load, guard)
        (self._model_pools if has_model else self._function_pools).append(pool)
        return pool

    async def open(self, *, lazy_reference: bool = False) -> None:
        """Loads every model. A lazy reference is loaded only when it is first called."""
        # A fault in a user's function should not wait for the models.
        await together(pool.open() for pool in self._function_pools)
        pools: list[Pool[Any]] = [self.sampler.pool] if "rollout" in self._plan.roles else []
        if pools and self._plan.replicas_share_gpus:
            # vLLM sizes its cache from the memory that is free, which must not move while it looks.
            await pools.pop().open()
        frozen = (None if lazy_reference else self.reference, self.teacher)
        pools += [*self._model_pools, *(model.pool for model in frozen if model)]
        await together(pool.open() for pool in [*pools, *self._trainer_pools.values()])

    async def reconnect_trainers(self, *, reload: bool) -> None:
        """Waits for every trainer. With `reload`, one that has trained loads its model again."""
        for role, pool in self._trainer_pools.items():
            await pool.wait(partial(getattr, pool, "members"))
            (self.trainers[role],) = pool.members.values()
        for trainer in self.trainers.values():
            if reload and not trainer.untouched:
                async with self._training():
                    await trainer.load()
        await self.weights.connect(self.trainers["trainer"])

    async def _clear_for(self, phase: Phase) -> None:
        """Puts to sleep the services whose memory the phase needs."""
        calls: list[Coroutine[Any, Any, None]] = []
        if phase is not Phase.SAMPLING:
            shares = self._plan.shares_trainers_device
            calls += [
                client.sleep() for p, client in self.sampler.pool.members.items() if shares(p)
            ]
            for role in ("reward", "reference", "teacher"):
                calls += map(_sleep_reward_service, filter(shares, self._membership.peers(role)))
        if phase is not Phase.TRAINING:
            for role, pool in self._trainer_pools.items():
                keep = phase is Phase.SYNC and role == "trainer"
                calls += [trainer.sleep(keep_weights=keep) for trainer in pool.members.values()]
        await together(map(_unless_lost, calls))


async def _sleep_reward_service(peer: Peer) -> None:
    request = reward_pb2.ScorerRegistryServiceSleepRequest()
    with peer.errors():
        await ScorerRegistryServiceStub(peer.channel).Sleep(request, metadata=peer.metadata)


async def _unless_lost(call: Coroutine[Any, Any, None]) -> None:
    try:
        await call
    except ServiceError as error:
        if not await error.is_loss():
            raise
