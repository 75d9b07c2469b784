"""Routing weights from the trainer to the replicas. The bytes never pass through here."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from quartet.client.colocation import PhaseGuard
from quartet.client.pool import Pool
from quartet.client.rollout import RolloutClient
from quartet.client.trainer import TrainerClient
from quartet.errors import InputError
from quartet.rpc.peer import ServiceError
from quartet.telemetry.spans import span
from quartet.v1.rollout_pb2 import Membership
from quartet.v1.types_pb2 import TRANSPORT_COLLECTIVE, Device, Route, Transport

log = logging.getLogger(__name__)

# A sync may fail this often in a row with no replica lost. From the second time on, the replicas
# that caused it are dropped.
_MOST_STRIKES = 4
_BROADCAST = (TRANSPORT_COLLECTIVE, 0)
_NEEDS = {
    "shared": "needs each replica on a trainer rank's device",
    "collective": "needs CPUs alone, or a GPU each: NCCL cannot broadcast within one GPU",
}


@dataclass(frozen=True)
class SyncSettings:
    transport: str  # "auto", "shared", "collective" or "stream"
    # These are the seconds of silence after which each is given up.
    replica_timeout: float
    trainer_timeout: float


def plan_routes(
    ranks: Sequence[Device], replicas: Sequence[Device], transport: str
) -> dict[tuple[Transport.ValueType, int], list[int]]:
    """Returns the workers on each route, keyed by its transport and sending rank."""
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


Call = Coroutine[Any, Any, None]
Failures = dict[RolloutClient | TrainerClient, ServiceError]


class WeightSync:
    """Routes are formed anew whenever the replicas have changed, or a transfer has broken."""

    def __init__(
        self, replicas: Pool[RolloutClient], settings: SyncSettings, guard: PhaseGuard
    ) -> None:
        self._replicas, self._settings, self._guard = replicas, settings, guard
        self._version: int | None = None  # of the trainer's weights; None while they change
        self._routed: list[RolloutClient] = []
        self._proven: list[RolloutClient] = []  # the replicas of the last successful sync
        self._lock = asyncio.Lock()
        self.routes: list[Route] = []

    async def connect(self, trainer: TrainerClient) -> None:
        """Call this at the start and after a restore, when no replica has the trainer's weights."""
        async with self._lock:
            self._trainer, self._version, self._routed = trainer, None, []
            for replica in self._replicas.members.values():
                replica.version = RolloutClient.NO_VERSION
            await self._sync()

    async def hold(self) -> None:
        """Call this before the weights change. None are sent until `release` or `publish`."""
        async with self._lock:
            self._version = None

    def release(self, version: int) -> None:
        """Names the new weights, which the next `catch_up` sends."""
        self._version = version

    async def publish(self, version: int) -> None:
        """Sends the weights to all replicas, unless they have this version already."""
        async with self._lock:
            self._version = version
            await self._sync()

    async def catch_up(self) -> None:
        async with self._lock:
            if self._version is not None:
                await self._sync()

    async def _sync(self) -> None:
        version, strikes = self._version, 0
        while replicas := list(self._replicas.members.values()):
            if version is not None and all(replica.version == version for replica in replicas):
                return
            with contextlib.ExitStack() as stack:
                for replica in replicas:
                    stack.enter_context(replica.peer.borrowed())
                async with self._guard():
                    failures = {} if replicas == self._routed else await self._route(replicas)
                    if not failures and version is not None:
                        failures = await self._send(replicas, version)
            if not failures:
                self._routed = self._proven = replicas
                return
            self._routed = []
            log.warning("the weights did not arrive: %s", "; ".join(map(str, failures.values())))
            # Those that only saw the route break say DATA_LOSS.
            blamed = {o: e for o, e in failures.items() if e.code is not grpc.StatusCode.DATA_LOSS}
            if (error := blamed.get(self._trainer)) or self._trainer.peer.gone.is_set():
                raise error or self._trainer.peer.loss
            await asyncio.sleep(0.1)
            strikes = 0 if any(replica.peer.gone.is_set() for replica in replicas) else strikes + 1
            if strikes >= (_MOST_STRIKES if self._proven else 2):
                raise [*blamed.values(), *failures.values()][0]
            # If all only saw it break, the newcomers are the most likely cause.
            blamed = blamed or dict.fromkeys(
                self._newcomers(replicas), next(iter(failures.values()))
            )
            for culprit, error in blamed.items() if strikes > 1 else ():
                culprit.peer.fail(str(error))

    def _newcomers(self, replicas: Sequence[RolloutClient]) -> list[RolloutClient]:
        """Returns the replicas that have never synced, unless all of them are new."""
        new = [replica for replica in replicas if replica not in self._proven]
        return new if len(new) < len(replicas) else []

    async def _route(self, replicas: Sequence[RolloutClient]) -> Failures:
        loaded = self._trainer.loaded
        workers = [(replica, device) for replica in replicas for device in replica.loaded.devices]
        try:
            transport = self._settings.transport
            plan = plan_routes(list(loaded.devices), [device for _, device in workers], transport)
        except InputError as error:
            if not (newcomers := self._newcomers(replicas)):
                raise
            for replica in newcomers:
                replica.peer.fail(f"{replica.peer}: {error}")
            return {replica: replica.peer.loss for replica in newcomers}
        self.routes, memberships = [], dict[int, Membership]()
        for (kind, rank), members in plan.items():
            route = Route(
                id=secrets.token_hex(16),
                transport=kind,
                rendezvous=self._trainer.peer.address,
                rendezvous_token=loaded.rendezvous_token,
                sender_rank=rank,
                receivers=len(members),
                silence=self._settings.replica_timeout,
            )
            self.routes.append(route)
            memberships |= {
                worker: Membership(route=route, index=i) for i, worker in enumerate(members)
            }
        joins: dict[RolloutClient, list[Membership]] = {}
        for worker, (replica, _) in enumerate(workers):
            joins.setdefault(replica, []).append(memberships[worker])
        calls = {replica: replica.join_route(members) for replica, members in joins.items()}
        return await self._all(self._trainer.open_routes(self.routes), calls)

    async def _send(self, replicas: Sequence[RolloutClient], version: int) -> Failures:
        with span("weight_sync", policy_version=version, replicas=len(replicas)):
            calls = {replica: replica.receive_weights(version) for replica in replicas}
            return await self._all(self._trainer.publish(version), calls)

    async def _all(self, sending: Call, calls: Mapping[RolloutClient, Call]) -> Failures:
        """Runs all sides of a transfer. If one fails, it aborts the others and waits for them."""
        peers: dict[RolloutClient | TrainerClient, Call] = {self._trainer: sending}
        peers.update(calls.items())
        owners = {asyncio.create_task(call): owner for owner, call in peers.items()}
        try:
            _, pending = await asyncio.wait(owners, return_when=asyncio.FIRST_EXCEPTION)
            deadline = time.monotonic() + self._settings.trainer_timeout
            while pending:
                await self._trainer.open_routes([])
                _, pending = await asyncio.wait(pending, timeout=0.5)
                for task in pending if time.monotonic() > deadline else ():
                    owners[task].peer.fail(
                        f"{owners[task].peer} is stuck in an update of its weights"
                    )
        finally:
            for task in owners:
                task.cancel()
            outcomes = await asyncio.gather(*owners, return_exceptions=True)
        failures: Failures = {}
        for owner, outcome in zip(owners.values(), outcomes, strict=True):
            if isinstance(outcome, ServiceError):
                failures[owner] = outcome
            elif outcome is not None:
                raise outcome
        return failures
