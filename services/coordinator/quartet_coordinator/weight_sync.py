"""Routing weights from the trainer to the replicas. The bytes never pass through here."""

import secrets
from collections.abc import Sequence

from quartet.errors import InputError
from quartet.telemetry.spans import span
from quartet.v1.types_pb2 import TRANSPORT_COLLECTIVE, Device, Route, Transport
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.concurrency import together

_BROADCAST = (TRANSPORT_COLLECTIVE, 0)
_NEEDS = {
    "shared": "needs each replica on a trainer rank's device",
    "collective": "needs CPUs alone, or a GPU each: NCCL cannot broadcast within one GPU",
}


def plan_routes(
    ranks: Sequence[Device], replicas: Sequence[Device], transport: str
) -> dict[tuple[Transport.ValueType, int], list[int]]:
    """The replicas on each route, by its transport and sending rank."""
    routes: dict[tuple[Transport.ValueType, int], list[int]] = {}
    for replica, device in enumerate(replicas):
        group = [ranks[0], *(replicas[member] for member in routes.get(_BROADCAST, ()))]
        possible = {
            "shared": device in ranks,
            # NCCL takes only one member on each GPU, and gloo cannot join a GPU's group.
            "collective": bool(device.gpu) == bool(ranks[0].gpu)
            and not any(device.gpu and device.gpu == other.gpu for other in group),
            "stream": True,
        }
        kind = next(filter(possible.get, possible)) if transport == "auto" else transport
        if not possible[kind]:
            raise InputError(f'weights.transport = "{kind}" {_NEEDS[kind]}; use "auto"')
        rank = ranks.index(device) if kind == "shared" else 0
        routes.setdefault((Transport.Value(f"TRANSPORT_{kind.upper()}"), rank), []).append(replica)
    return routes


class WeightSync:
    def __init__(self, trainer: TrainerClient, replicas: Sequence[RolloutClient]) -> None:
        self._trainer = trainer
        self._replicas = replicas
        self._published: int | None = None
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
        """Unless the replicas have it already."""
        if version == self._published or not self._replicas:
            return
        self._published = version
        receipts = [replica.receive_weights(version) for replica in self._replicas]
        with span("weight_sync", policy_version=version, replicas=len(receipts)):
            await together([self._trainer.publish(version), *receipts])
