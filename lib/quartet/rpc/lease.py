"""Which runs use a service. A lease lasts as long as the stream that acquired it."""

import asyncio
import contextlib
import hmac
import itertools
import logging
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from quartet.errors import EvictedError, StateError
from quartet.v1 import lease_pb2, lease_pb2_grpc

log = logging.getLogger(__name__)

# A holder that has just exited may not have been noticed yet.
_HANDOVER_SECONDS = 2


@dataclass(eq=False)
class _Claim:
    request: lease_pb2.AcquireRequest
    events: asyncio.Queue[Exception | None] = field(default_factory=asyncio.Queue)  # None: draining

    def supersedes(self, other: "_Claim") -> bool:
        ours, theirs = self.request, other.request
        same = ours.owner and hmac.compare_digest(ours.owner.encode(), theirs.owner.encode())
        return bool(same) and ours.started >= theirs.started


class Leases(lease_pb2_grpc.LeaseServiceServicer):
    """`unload` is called whenever a lease has ended, and finishes before the next is granted."""

    def __init__(self, unload: Callable[[], Awaitable[None]], *, exclusive: bool = True) -> None:
        self.runs: dict[str, lease_pb2.AcquireRequest] = {}  # by lease id
        self._exclusive = exclusive
        self._unload = unload
        self._holders: list[_Claim] = []
        self._queue: dict[_Claim, tuple[float, int]] = {}  # The smallest value goes next.
        self._arrivals = itertools.count()
        self._changed = asyncio.Event()
        self._leaving = False
        self._unloading: asyncio.Future[None] | None = None

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait_for_lease(self, claim: _Claim) -> None:
        request = claim.request
        urgency = request.priority + (2.0**32 if request.returning else 0)
        for holder in filter(claim.supersedes, self._holders):
            later = request.started > holder.request.started
            ending = EvictedError("another coordinator of this run has taken it")
            holder.events.put_nowait(ending if later else StateError("the run has leased it again"))
            urgency = math.inf
        self._queue[claim] = position = -urgency, next(self._arrivals)
        try:
            async with asyncio.timeout(None if request.wait else _HANDOVER_SECONDS):
                while self._holders or position != min(self._queue.values()):
                    await self._changed.wait()
        except TimeoutError:
            first = [*self._holders, *self._queue][0].request.run
            raise StateError(
                f"it is in use by the run {first!r}; services.queue = true waits"
            ) from None
        finally:
            del self._queue[claim]
            self._notify()

    async def Acquire(
        self, request: lease_pb2.AcquireRequest, context: object
    ) -> AsyncIterator[lease_pb2.AcquireResponse]:
        claim, lease = _Claim(request), secrets.token_hex(16)
        if self._exclusive:
            await self._wait_for_lease(claim)
        self._holders.append(claim)
        if self._leaving:
            claim.events.put_nowait(None)
        try:
            if self._unloading is not None:
                await asyncio.wait([self._unloading])
            self.runs[lease] = request
            log.info("leased to %r", request.run)
            yield lease_pb2.AcquireResponse(lease_id=lease)
            while (ending := await claim.events.get()) is None:
                yield lease_pb2.AcquireResponse(lease_id=lease, leaving=True)
            raise ending
        finally:
            if self.runs.pop(lease, None) is not None:
                self._unloading = asyncio.ensure_future(self._unload())
            self._holders.remove(claim)
            self._notify()

    async def drain(self, seconds: float) -> None:
        """Tells the runs that the service is about to stop, and waits for them to let go."""
        self._leaving = True
        for holder in self._holders:
            holder.events.put_nowait(None)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._holders:
                    await self._changed.wait()
