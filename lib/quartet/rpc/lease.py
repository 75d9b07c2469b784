"""Which runs use a service. A lease lasts as long as the stream that acquired it."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable

from quartet.errors import StateError
from quartet.v1 import lease_pb2, lease_pb2_grpc

log = logging.getLogger(__name__)

# A holder that has just exited may not have been noticed yet.
_HANDOVER_SECONDS = 2


class Leases(lease_pb2_grpc.LeaseServiceServicer):
    """`unload` is called whenever a lease has ended, and finishes before the next is granted."""

    def __init__(self, unload: Callable[[], Awaitable[None]], *, exclusive: bool = True) -> None:
        self.runs: dict[str, str] = {}  # by lease id
        self._exclusive = exclusive
        self._holder = ""
        self._unload = unload
        self._free = asyncio.Event()
        self._free.set()
        self._unloading: asyncio.Future[None] | None = None

    async def _take_turn(self, run: str) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._free.wait(), _HANDOVER_SECONDS)
        if not self._free.is_set():
            raise StateError(f"it is in use by the run {self._holder!r}")
        self._free.clear()
        self._holder = run

    async def Acquire(
        self, request: lease_pb2.AcquireRequest, context: object
    ) -> AsyncIterator[lease_pb2.AcquireResponse]:
        if self._exclusive:
            await self._take_turn(request.run)
        lease = secrets.token_hex(16)
        try:
            if self._unloading is not None:
                await asyncio.wait([self._unloading])
            self.runs[lease] = request.run
            log.info("leased to %r", request.run)
            yield lease_pb2.AcquireResponse(lease_id=lease)
            await asyncio.Event().wait()
        finally:
            if self.runs.pop(lease, None) is not None:
                self._unloading = asyncio.ensure_future(self._unload())
            self._free.set()
