"""The run's services, loaded with its models and joined to each other."""

from dataclasses import dataclass
from typing import Self

from quartet.v1 import rollout_pb2, trainer_pb2, types_pb2
from quartet_coordinator.clients.reference import ReferenceClient
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.score_hosts import GrpcHost, ScoreHost
from quartet_coordinator.clients.scoring import Scorers
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Reward
from quartet_coordinator.launch.cluster import Cluster
from quartet_coordinator.plan import Plan
from quartet_coordinator.weight_sync import WeightSync

_HEADS = {"trainer": trainer_pb2.HEAD_POLICY, "critic": trainer_pb2.HEAD_VALUE}
_GPU_SHARE_ALONE, _GPU_SHARE_CROWDED = 0.85, 0.3


@dataclass(frozen=True)
class Team:
    trainers: dict[str, TrainerClient]  # by role
    replicas: list[RolloutClient]
    scorers: Scorers
    reference: ReferenceClient | None
    teacher: ReferenceClient | None
    weights: WeightSync

    @classmethod
    async def load(cls, plan: Plan, cluster: Cluster) -> Self:
        config, peers = plan.config, cluster.peers
        trainers = {role: TrainerClient(peers[role][0]) for role in _HEADS if role in peers}
        replicas = [RolloutClient(peer) for peer in peers["rollout"]]
        hosts: dict[Reward, list[ScoreHost]] = {
            r: [cluster.custom[r]] if r.is_custom else [GrpcHost(r, p) for p in peers["reward"]]
            for r in config.rewards
        }
        crowded = [replica for replica in replicas if cluster.shares_gpu(replica.peer, config)]
        scorers = Scorers(hosts, plan.dataset.stop_texts)
        reference = teacher = None
        if config.train.kl_coef:
            reference = ReferenceClient(
                peers.get("reference") or peers["reward"], config.model.name, config
            )
        if config.model.teacher:
            teacher = ReferenceClient(
                peers.get("teacher") or peers["reward"], config.model.teacher, config
            )

        async def load_replica(replica: RolloutClient) -> None:
            share = config.rollout.gpu_memory_fraction
            if share == "auto":
                share = _GPU_SHARE_CROWDED if replica in crowded else _GPU_SHARE_ALONE
            await replica.load(config, plan.dataset.max_length, share)

        # A fault in a user's function should not wait for the models.
        await scorers.load(config, models=False)
        # vLLM sizes its cache from the memory that is free, which must not move while it looks.
        await together(map(load_replica, crowded))
        await together(
            [
                *(load_replica(r) for r in replicas if r not in crowded),
                *(trainer.load(config, _HEADS[role]) for role, trainer in trainers.items()),
                scorers.load(config, models=True),
                *(model.load() for model in (reference, teacher) if model),
            ]
        )
        weights = WeightSync(trainers["trainer"], replicas)
        await weights.connect(config.weights.transport)
        return cls(trainers, replicas, scorers, reference, teacher, weights)

    def describe(self) -> list[str]:
        engines = {
            _word(rollout_pb2.Engine.Name(replica.loaded.engine))
            + (f" ({replica.loaded.engine_reason})" if replica.loaded.engine_reason else "")
            for replica in self.replicas
        }
        transports = {_word(types_pb2.Transport.Name(r.transport)) for r in self.weights.routes}
        trainer = self.trainers["trainer"].loaded
        ranks = f"{len(trainer.devices)} rank{'s' * (len(trainer.devices) > 1)}"
        precision = _word(types_pb2.Precision.Name(trainer.precision))
        return [
            f"engine   {', '.join(sorted(engines))}",
            f"trainer  DeepSpeed ZeRO-{trainer.zero_stage}, {ranks}, {precision}",
            f"weights  {', '.join(sorted(transports))}",
        ]


def _word(enum_name: str) -> str:
    return enum_name.partition("_")[2].lower()
