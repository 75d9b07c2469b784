"""The run's services, loaded with its models and joined to each other."""

from collections.abc import Coroutine
from functools import cached_property
from typing import Any

from quartet.client.colocation import Colocation, Phase
from quartet.client.trainer import TrainerClient
from quartet.client.weight_sync import WeightSync
from quartet.concurrency import together
from quartet.environment.episode import POLICY
from quartet.rpc.peer import Peer, ServiceError
from quartet.v1 import reward_pb2, rollout_pb2, trainer_pb2, types_pb2
from quartet.v1.reward_pb2_grpc import ScorerRegistryServiceStub
from quartet_coordinator.chat.models import LocalModel, RemoteModel, frozen_model
from quartet_coordinator.cluster.cluster import Cluster
from quartet_coordinator.environments.runner import EnvironmentRunner
from quartet_coordinator.runtime.loader import Loader
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.scoring.grpc import ScorerBackend
from quartet_coordinator.scoring.judge import JudgeBackend
from quartet_coordinator.scoring.scorers import PooledBackend, Scorers
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.sizing.fit import TRAINERS
from quartet_coordinator.sizing.roles import needed_roles


class Services:
    def __init__(self, plan: Preflight, cluster: Cluster) -> None:
        config, dataset, roles = plan.config, plan.dataset, needed_roles(plan.config)
        self.cluster, self._loader = cluster, Loader(plan.workload, cluster)
        loader, turns = self._loader, Colocation(self._clear_for if self._loader.sleeps else None)
        sampling, self._training = turns.of(Phase.SAMPLING), turns.of(Phase.TRAINING)
        self._trainers = {
            role: loader.trainer(role, dataset.heads, self._training)
            for role in TRAINERS
            if role in roles
        }
        self.trainers: dict[str, TrainerClient] = {}  # by role, since the last `regroup`
        self.sampler = loader.sampler(dataset.max_length, sampling)
        self._samples = "rollout" in roles
        self.reference, self.teacher = (
            loader.frozen(role, sampling) if role in roles else None
            for role in ("reference", "teacher")
        )
        self.frozen = {own.name: frozen_model(own, config, self.sampler) for own in config.frozen}
        self.director: EnvironmentRunner | None = None
        self._dataset = dataset
        if config.environments:
            models = {POLICY: self.policy, **self.frozen}
            self.director = EnvironmentRunner(config, plan.folder, models, self.sampler)

        def host(reward: RewardConfig) -> ScorerBackend:
            if reward.judge:
                return JudgeBackend(reward, self.frozen[reward.judge])
            return loader.score_host(reward, sampling)

        watched = [reward.model_copy(update={"weight": 0.0}) for reward in config.eval.rewards]
        hosts = {reward: host(reward) for reward in config.rewards}
        self._hosts = hosts | {
            own: host(reward) for own, reward in zip(watched, config.eval.rewards, strict=True)
        }
        self.scorers = Scorers(hosts, dataset.encoder.stop_texts)
        # The same and, at no weight, those that are only watched.
        self.examiners = Scorers(self._hosts, dataset.encoder.stop_texts)
        self.weights = WeightSync(self.sampler.pool, config, turns.of(Phase.SYNC))
        self.sampler.catch_up = self.weights.catch_up

    @cached_property
    def policy(self) -> LocalModel:
        return LocalModel(self._dataset.encoder, self.sampler, self._dataset.max_length)

    async def load(self) -> None:
        scorers = {
            r: host.pool for r, host in self._hosts.items() if isinstance(host, PooledBackend)
        }
        # A fault in a user's function should not wait for the models.
        if self.director:
            await self.director.start()
        await together(pool.open() for reward, pool in scorers.items() if not reward.model)
        pools: list[Any] = [self.sampler.pool] * self._samples
        if pools and self._loader.replicas_have_neighbours:
            # vLLM sizes its cache from the memory that is free, which must not move while it looks.
            await pools.pop().open()
        pools += [pool for reward, pool in scorers.items() if reward.model]
        pools += [model.pool for model in (self.reference, self.teacher) if model]
        await together(pool.open() for pool in [*pools, *self._trainers.values()])

    async def aclose(self) -> None:
        if self.director:
            await self.director.close()
        await together(own.close() for own in self.frozen.values() if isinstance(own, RemoteModel))

    async def regroup(self, *, afresh: bool) -> None:
        """Waits for every trainer. If `afresh`, one that has trained loads its model again."""
        for role, pool in self._trainers.items():
            await pool.wait(lambda: pool.members)  # noqa: B023
            (self.trainers[role],) = pool.members.values()
        for trainer in self.trainers.values():
            if afresh and not trainer.untouched:
                async with self._training():
                    await trainer.load()
        await self.weights.connect(self.trainers["trainer"])

    async def _clear_for(self, phase: Phase) -> None:
        calls: list[Coroutine[Any, Any, None]] = []
        if phase is not Phase.SAMPLING:
            replicas, meets = self.sampler.pool.members, self._loader.meets_trainers
            calls += [replica.sleep() for peer, replica in replicas.items() if meets(peer)]
            holders = (
                p for role in ("reward", "reference", "teacher") for p in self.cluster.peers(role)
            )
            calls += map(_put_to_sleep, filter(meets, holders))
        for role, pool in self._trainers.items() if phase is not Phase.TRAINING else ():
            keep = phase is Phase.SYNC and role == "trainer"
            calls += [trainer.sleep(keep_weights=keep) for trainer in pool.members.values()]
        await together(map(_unless_lost, calls))

    def describe(self) -> list[str]:
        engines = {
            _word(rollout_pb2.Engine.Name(replica.loaded.engine))
            + (f" ({replica.loaded.engine_reason})" if replica.loaded.engine_reason else "")
            for replica in self.sampler.pool.members.values()
        }
        transports = {_word(types_pb2.Transport.Name(r.transport)) for r in self.weights.routes}
        loaded, request = self.trainers["trainer"].loaded, self.trainers["trainer"].request
        trainer = [
            f"DeepSpeed ZeRO-{loaded.zero_stage}",
            f"{len(loaded.devices)} rank{'s' * (len(loaded.devices) > 1)}",
            _word(types_pb2.Precision.Name(loaded.precision)),
            f"padded ({loaded.padding_reason})" if loaded.padding_reason else "packed",
            *[f"offload of {_word(trainer_pb2.Offload.Name(request.offload))}"]
            * bool(request.offload),
            *[f"{'Q' * request.model.four_bit}LoRA"] * request.model.HasField("adapter"),
            *["in turns with sampling"] * self._loader.sleeps,
        ]
        lines = [
            f"engine   {', '.join(sorted(engines))}",
            f"trainer  {', '.join(trainer)}",
            f"weights  {', '.join(sorted(transports))}",
        ]
        return lines if self._samples else lines[1:2]


async def _put_to_sleep(peer: Peer) -> None:
    request = reward_pb2.ScorerRegistryServiceSleepRequest()
    with peer.errors():
        await ScorerRegistryServiceStub(peer.channel).Sleep(request, metadata=peer.metadata)


async def _unless_lost(call: Coroutine[Any, Any, None]) -> None:
    try:
        await call
    except ServiceError as error:
        if not await error.is_loss():
            raise


def _word(enum_name: str) -> str:
    return enum_name.partition("_")[2].lower()
