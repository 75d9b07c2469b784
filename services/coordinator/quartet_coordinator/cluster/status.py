"""A run as seen from outside: its metrics for OpenTelemetry, and CoordinatorService."""

import asyncio
import contextlib
import json
import socket
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import ClassVar

from opentelemetry.metrics import Observation

from quartet.concurrency import together
from quartet.errors import InputError
from quartet.rpc.credentials import Credentials
from quartet.rpc.guard import Guard
from quartet.rpc.peer import ServiceError
from quartet.rpc.server import Server
from quartet.telemetry.meters import gauge
from quartet.v1 import coordinator_pb2 as pb
from quartet.v1 import coordinator_pb2_grpc, info_pb2
from quartet_coordinator.cluster.cluster import Cluster
from quartet_coordinator.cluster.supervisor import Service
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.storage.folder import RunFolder

_RECENT_STEPS = 5
_ANSWER_SECONDS = 5
# This maps each OpenTelemetry name to its key in metrics.jsonl and its unit.
_GAUGES = {
    "step": ("step", "{step}"),
    "step.duration": ("time/step", "s"),
    "throughput": ("tokens_per_second", "{token}/s"),
    "staleness": ("staleness/max", "{step}"),
    "reward": ("reward/mean", "1"),
}


class RunStatus(coordinator_pb2_grpc.CoordinatorServiceServicer):
    current: ClassVar["RunStatus | None"] = None  # A command may go through several runs.

    def __init__(self, step: int, steps: int) -> None:
        self.queues = Counter(sampling=0, scoring=0, training=0)  # These count episodes.
        self._step, self._steps = step, steps
        self._recent: deque[Metrics] = deque(maxlen=_RECENT_STEPS)
        self._before: dict[str, info_pb2.Activity] = {}  # The keys are instance ids.
        self._furthest = step
        self.cluster: Cluster | None = None
        self.listeners: list[Callable[[Metrics], None]] = []
        RunStatus.current = self

    def latest(self, key: str) -> list[Observation]:
        return [Observation(metrics[key]) for metrics in list(self._recent)[-1:] if key in metrics]

    async def watch(self, cluster: Cluster) -> None:
        """Starts to report on the cluster. Idle shares are counted from this moment."""
        self.cluster = cluster
        replicas = await together(map(self._replica, cluster.services))
        self._before = {replica.now.instance: replica.now.activity for replica in replicas}

    def begin(self, step: int) -> None:
        self._step = step
        self.queues.subtract(self.queues.copy())

    def record(self, step: int, steps: int, metrics: Metrics) -> None:
        self._step, self._steps = step, steps
        self._recent.append({"step": step, **metrics})
        if self.cluster and step > self._furthest:
            self._furthest = step
            self.cluster.note_progress()
        for listener in self.listeners:
            listener(metrics)

    async def replicas(self) -> list[pb.ReplicaStatus]:
        services = self.cluster.services if self.cluster else []
        return await together(self._replica(s) for s in services if not s.is_alias)

    async def _replica(self, service: Service) -> pb.ReplicaStatus:
        status = pb.ReplicaStatus(role=service.role, address=service.address)
        if service.peer and service.about:
            status.before.CopyFrom(self._before.get(service.about.instance, service.about.activity))
            with contextlib.suppress(ServiceError):
                status.now.CopyFrom(await service.peer.describe(_ANSWER_SECONDS))
        return status

    @property
    def _live(self) -> Cluster:
        if self.cluster is None:
            raise InputError("the run's services are still starting")
        return self.cluster

    async def Join(self, request: pb.JoinRequest, context: object) -> pb.JoinResponse:
        await asyncio.shield(self._live.join(request.role, request.address))
        return pb.JoinResponse()

    async def Leave(self, request: pb.LeaveRequest, context: object) -> pb.LeaveResponse:
        await asyncio.shield(self._live.leave(request.address))
        return pb.LeaveResponse()

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: object
    ) -> pb.GetStatusResponse:
        replicas = await self.replicas()
        means = {
            key: sum(metrics.get(key, 0) for metrics in self._recent) / len(self._recent)
            for key in set().union(*self._recent)
        }
        return pb.GetStatusResponse(
            step=self._step, steps=self._steps, metrics=means, queues=self.queues, replicas=replicas
        )

    @contextlib.asynccontextmanager
    async def serving(self, folder: RunFolder) -> AsyncIterator[None]:
        credentials = Credentials().with_new_token()
        server = Server([self], Guard(credentials.token))
        address = await server.start("127.0.0.1:0", credentials)
        try:
            await server.set_ready(True)
            control = {"host": socket.gethostname(), "address": address, "token": credentials.token}
            folder.control.unlink(missing_ok=True)
            folder.control.touch(mode=0o600)
            folder.control.write_text(json.dumps(control))
            yield
        finally:
            await server.stop()


def _latest(key: str) -> list[Observation]:
    return RunStatus.current.latest(key) if RunStatus.current else []


def _queues() -> list[Observation]:
    queues = RunStatus.current.queues.items() if RunStatus.current else ()
    return [Observation(count, {"stage": stage}) for stage, count in queues]


for _name, (_key, _unit) in _GAUGES.items():
    gauge(_name, _unit, partial(_latest, _key))
gauge("queue", "{episode}", _queues)
