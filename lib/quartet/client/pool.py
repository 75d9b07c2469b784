"""The replicas of a role that have something loaded. They come and go, and work waits for them."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from quartet.client.colocation import PhaseGuard
from quartet.errors import QuartetError
from quartet.rpc.peer import Peer, ServiceError

if TYPE_CHECKING:
    from quartet_coordinator.cluster.cluster import Cluster

T = TypeVar("T")
R = TypeVar("R")
_POLL_SECONDS = 0.02


class Pool(Generic[T]):
    def __init__(
        self,
        cluster: "Cluster",
        role: str,
        load: Callable[[Peer], Awaitable[T]],
        turn: PhaseGuard = contextlib.nullcontext,
    ) -> None:
        self._cluster, self.role, self._load, self._turn = cluster, role, load, turn
        self._loaded: dict[Peer, T] = {}
        self.outstanding: Counter[Peer] = Counter()

    @property
    def members(self) -> dict[Peer, T]:
        """Those that take work, in the order in which the run names them."""
        peers = (peer for peer in self._cluster.peers(self.role) if peer.takes_work)
        return {peer: self._loaded[peer] for peer in peers if peer in self._loaded}

    @property
    def size(self) -> int:
        """With those that are lost."""
        return sum(s.role == self.role and not s.twin for s in self._cluster.services)

    async def _add(self, peer: Peer) -> None:
        async with self._turn():
            self._loaded[peer] = await self._load(peer)
        self._loaded = {own: item for own, item in self._loaded.items() if not own.gone.is_set()}

    async def open(self) -> None:
        """Returns once all that are there have loaded."""
        self._cluster.load(self.role, self._add)
        await self.wait(lambda: set(self.members) >= set(self._cluster.peers(self.role)) != set())

    async def wait(
        self, condition: Callable[[], object], nudge: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        patience, since = self._cluster.config.services.patience, time.monotonic()
        while not condition():
            if nudge:
                await nudge()
            services = self._cluster.in_role(self.role)
            if not services:
                raise QuartetError(self._cluster.given_up.get(self.role, f"no {self.role} is left"))
            if any(service.peer or service.handle for service in services):
                since = time.monotonic()
            elif time.monotonic() - since > patience:
                raise QuartetError(
                    f"no {self.role} service has answered for {patience:g} s, at "
                    f"{', '.join(s.address for s in services)}; start one, and run this again"
                )
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def lend(self, peer: Peer, work: int) -> Iterator[T]:
        self.outstanding[peer] += work
        try:
            with peer.borrowed():
                yield self._loaded[peer]
        finally:
            self.outstanding -= Counter({peer: work})

    async def call(self, work: int, request: Callable[[T], Awaitable[R]]) -> R:
        """On the replica with the least to do and, if that is lost, on another."""
        while True:
            await self.wait(lambda: self.members)
            try:
                with self.lend(min(self.members, key=self.outstanding.__getitem__), work) as member:
                    return await request(member)
            except ServiceError as error:
                if not await error.is_loss():
                    raise
