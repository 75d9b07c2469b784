"""The replicas of one role that have a model loaded. Work waits while they come and go."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Generic, Protocol, TypeVar

from quartet.client.colocation import PhaseGuard
from quartet.rpc.peer import Peer, ServiceError

T = TypeVar("T")
R = TypeVar("R")
_POLL_SECONDS = 0.02


class Membership(Protocol):
    """It knows which services are leased in each role."""

    def peers(self, role: str) -> list[Peer]:
        """Returns the services that are leased now, in a fixed order."""

    def size(self, role: str) -> int:
        """Counts the role's services, including lost ones."""

    def load(self, role: str, loader: Callable[[Peer], Coroutine[None, None, None]]) -> None:
        """Runs `loader` on each of the role's services, now and whenever one joins or returns."""

    def check_patience(self, role: str, last_seen: float) -> float:
        """Returns when the role last had a service, or raises if it is useless to wait on."""


class Pool(Generic[T]):
    def __init__(
        self,
        membership: Membership,
        role: str,
        load: Callable[[Peer], Awaitable[T]],
        guard: PhaseGuard = contextlib.nullcontext,
    ) -> None:
        self._membership, self.role, self._load, self._guard = membership, role, load, guard
        self._loaded: dict[Peer, T] = {}
        self.is_open = False
        self.outstanding: Counter[Peer] = Counter()  # the work that each replica has under way

    @property
    def members(self) -> dict[Peer, T]:
        """These are the replicas that take work, each with its client."""
        peers = (peer for peer in self._membership.peers(self.role) if peer.takes_work)
        return {peer: self._loaded[peer] for peer in peers if peer in self._loaded}

    @property
    def size(self) -> int:
        return self._membership.size(self.role)

    async def _add(self, peer: Peer) -> None:
        async with self._guard():
            self._loaded[peer] = await self._load(peer)
        self._loaded = {p: client for p, client in self._loaded.items() if not p.gone.is_set()}

    async def open(self) -> None:
        """Returns once every leased replica has loaded."""
        self.is_open = True
        self._membership.load(self.role, self._add)
        peers = self._membership.peers
        await self.wait(lambda: set(self.members) >= set(peers(self.role)) != set())

    async def wait(
        self, condition: Callable[[], object], nudge: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        last_seen = time.monotonic()
        while not condition():
            if nudge:
                await nudge()
            last_seen = self._membership.check_patience(self.role, last_seen)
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
        """Sends the request to the least busy replica, and to another if that one is lost."""
        while True:
            await self.wait(lambda: self.members)
            try:
                with self.lend(min(self.members, key=self.outstanding.__getitem__), work) as member:
                    return await request(member)
            except ServiceError as error:
                if not await error.is_loss():
                    raise
