"""Letting the number of rollout replicas follow the time that the trainer waits for them."""

import asyncio
import contextlib
from collections.abc import Iterator
from statistics import median

from quartet.concurrency import until
from quartet_coordinator.cluster.cluster import Cluster
from quartet_coordinator.cluster.status import RunStatus
from quartet_coordinator.cluster.supervisor import Service
from quartet_coordinator.console import report
from quartet_coordinator.metrics.step import Metrics, waits

_STEPS = 5  # Each decision rests on this many steps.
_TOO_LONG, _NEGLIGIBLE = 0.2, 0.05  # These are the shares of a step that the trainer waits.
# After a replica was wanted, none is removed for this many steps.
_COOLDOWN_STEPS = 50


class ScalingPolicy:
    """After each step, it decides to add a replica (1), to remove one (-1) or neither (0)."""

    def __init__(self) -> None:
        self._shares: list[float] = []
        self._cooldown = 0

    def reset(self) -> None:
        self._shares.clear()

    def observe(self, metrics: Metrics) -> int:
        share = waits(metrics)[0] / metrics["time/step"]
        self._shares = [*self._shares, share][-_STEPS:]
        self._cooldown -= 1
        if len(self._shares) < _STEPS:
            return 0
        if median(self._shares) > _TOO_LONG:
            self._cooldown = _COOLDOWN_STEPS
            return 1
        return -1 if max(self._shares) < _NEGLIGIBLE and self._cooldown <= 0 else 0


@contextlib.contextmanager
def autoscaling(cluster: Cluster, status: RunStatus) -> Iterator[None]:
    most, add_replica = cluster.launched.max_replicas, cluster.launched.add_replica
    policy, changes, added = ScalingPolicy(), list[asyncio.Task[None]](), list[Service]()

    async def change(direction: int) -> None:
        if direction < 0:
            report("The trainer does not wait, so a rollout replica is removed.")
            await cluster.remove(added.pop())
        elif add_replica and (handle := await add_replica()):
            report("The trainer waits for samples, so a rollout replica is added.")
            added.append(service := cluster.add("rollout", handle=handle))
            await until(lambda: service.is_ready or service.removal_reason)
        policy.reset()

    def observe(metrics: Metrics) -> None:
        direction = policy.observe(metrics)
        has_room = sum(service.role == "rollout" for service in cluster.services) < most
        is_possible = (direction > 0 and has_room) or (direction < 0 and added)
        if is_possible and all(task.done() for task in changes):
            changes[:] = [asyncio.create_task(change(direction))]

    if most:
        status.listeners.append(observe)
    try:
        yield
    finally:
        for task in changes:
            task.cancel()
