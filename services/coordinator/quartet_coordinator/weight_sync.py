"""Routing weights from the trainer to the replicas. The bytes never pass through here."""

import secrets
from collections.abc import Sequence

from quartet.errors import InputError
from quartet.v1.types_pb2 import TRANSPORT_COLLECTIVE, TRANSPORT_SHARED, Device, Route, Transport
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.concurrency import together


def plan_routes(
    ranks: Sequence[Device], replicas: Sequence[Device], transport: str
) -> dict[tuple[Transport.ValueType, int], list[int]]:
    """The replicas on each route, by its transport and sending rank."""
    routes: dict[tuple[Transport.ValueType, int], list[int]] = {}
    for replica, device in enumerate(replicas):
        if device in ranks and transport != "collective":
            routes.setdefault((TRANSPORT_SHARED, ranks.index(device)), []).append(replica)
            continue
        if transport == "shared":
            raise InputError(
                'weights.transport = "shared" needs each replica on a trainer rank\'s device'
            )
        if bool(device.gpu) != bool(ranks[0].gpu):
            raise InputError(
                "the trainer and the rollout replicas must all be on GPUs, or all on CPUs"
            )
        members = routes.setdefault((TRANSPORT_COLLECTIVE, 0), [])
        if device.gpu and device in [ranks[0], *(replicas[member] for member in members)]:
            raise InputError(
                'NCCL cannot broadcast within one GPU; use weights.transport = "auto", and one '
                "rollout replica per GPU"
            )
        members.append(replica)
    return routes


class WeightSync:
    def __init__(self, trainer: TrainerClient, replicas: Sequence[RolloutClient]) -> None:
        self._trainer = trainer
        self._replicas = replicas
        self.routes: list[Route] = []

    async def connect(self, transport: str) -> None:
        loaded = self._trainer.loaded
        plan = plan_routes(
            list(loaded.devices), [r.loaded.device for r in self._replicas], transport
        )
        self.routes = [
            Route(
                id=secrets.token_hex(16),
                transport=kind,
                rendezvous=self._trainer.peer.address,
                rendezvous_token=loaded.rendezvous_token,
                sender_rank=rank,
                receivers=len(members),
            )
            for (kind, rank), members in plan.items()
        ]
        joins = [
            self._replicas[member].join_route(route, index)
            for route, members in zip(self.routes, plan.values(), strict=True)
            for index, member in enumerate(members)
        ]
        await together([self._trainer.open_routes(self.routes), *joins])

    async def publish(self, version: int) -> None:
        receipts = [replica.receive_weights(version) for replica in self._replicas]
        await together([self._trainer.publish(version), *receipts])
