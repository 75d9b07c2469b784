"""The run's services, loaded with its models and joined to each other."""

from dataclasses import dataclass
from typing import Self

from quartet.rpc.peer import Peer
from quartet.v1 import rollout_pb2, types_pb2
from quartet_coordinator.clients.reference import ReferenceClient
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.score_hosts import GrpcHost, ScoreHost
from quartet_coordinator.clients.scoring import Scorers
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Config, Reward
from quartet_coordinator.launch.cluster import Cluster
from quartet_coordinator.needs import needed_roles
from quartet_coordinator.plan import Plan
from quartet_coordinator.weight_sync import WeightSync

_GPU_SHARE_ALONE, _GPU_SHARE_CROWDED = 0.85, 0.3


async def load_replica(
    peer: Peer, cluster: Cluster, config: Config, max_length: int
) -> RolloutClient:
    share, replica = config.rollout.gpu_memory_fraction, RolloutClient(peer)
    if share == "auto":
        share = _GPU_SHARE_CROWDED if cluster.shares_gpu(peer, config) else _GPU_SHARE_ALONE
    await replica.load(config, max_length, share)
    return replica


def score_hosts(reward: Reward, cluster: Cluster) -> list[ScoreHost]:
    if reward.is_custom:
        return [cluster.custom[reward]]
    return [GrpcHost(reward, peer) for peer in cluster.peers["reward"]]


@dataclass(frozen=True)
class Team:
    trainers: dict[str, TrainerClient]  # by role
    replicas: list[RolloutClient]
    scorers: Scorers
    examiners: Scorers  # the same and, at no weight, those that are only watched
    reference: ReferenceClient | None
    teacher: ReferenceClient | None
    weights: WeightSync

    @classmethod
    async def load(cls, plan: Plan, cluster: Cluster) -> Self:
        config, dataset, peers, roles = (
            plan.config,
            plan.dataset,
            cluster.peers,
            needed_roles(plan.config),
        )
        trainers: dict[str, TrainerClient] = {
            r: TrainerClient(peers[r][0]) for r in ("trainer", "critic") if r in roles
        }
        hosts = {reward: score_hosts(reward, cluster) for reward in config.rewards}
        watched = {
            r.model_copy(update={"weight": 0.0}): score_hosts(r, cluster)
            for r in config.eval.rewards
        }
        stops = dataset.encoder.stop_texts
        scorers, examiners = Scorers(hosts, stops), Scorers(hosts | watched, stops)
        names = {"reference": config.model.reference, "teacher": config.model.teacher}
        frozen = {
            role: ReferenceClient(
                peers.get(role) or peers["reward"], name or config.model.name, config
            )
            for role, name in names.items()
            if role in roles
        }
        replicas: dict[Peer, RolloutClient] = {}

        async def add_replica(peer: Peer) -> None:
            replicas[peer] = await load_replica(peer, cluster, config, dataset.max_length)

        samplers = peers.get("rollout", [])
        # A fault in a user's function should not wait for the models.
        await examiners.load(config, models=False)
        # vLLM sizes its cache from the memory that is free, which must not move while it looks.
        await together(add_replica(peer) for peer in samplers if cluster.shares_gpu(peer, config))
        await together(
            [
                *(add_replica(peer) for peer in samplers if peer not in replicas),
                *(trainer.load(config, dataset.heads) for trainer in trainers.values()),
                examiners.load(config, models=True),
                *(model.load() for model in frozen.values()),
            ]
        )
        ordered = [replicas[peer] for peer in samplers]
        weights = WeightSync(trainers["trainer"], ordered)
        await weights.connect(config.weights.transport)
        return cls(
            trainers,
            ordered,
            scorers,
            examiners,
            frozen.get("reference"),
            frozen.get("teacher"),
            weights,
        )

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
        lines = [
            f"engine   {', '.join(sorted(engines))}",
            f"trainer  DeepSpeed ZeRO-{trainer.zero_stage}, {ranks}, {precision}",
            f"weights  {', '.join(sorted(transports))}",
        ]
        return lines if self.replicas else lines[1:2]


def _word(enum_name: str) -> str:
    return enum_name.partition("_")[2].lower()
