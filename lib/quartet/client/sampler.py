"""Sharing prompts out among the rollout replicas, and again if one is lost."""

import heapq
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence

import grpc

from quartet.client.colocation import PhaseGuard
from quartet.client.pool import Pool
from quartet.client.rollout import RolloutClient, Sampling
from quartet.client.types import Group, SampleRequest, Trajectory
from quartet.concurrency import together
from quartet.rpc.peer import Peer, ServiceError
from quartet.telemetry.spans import span

# Takes groups as they end, all that ended at once, and how many more their share has.
OnGroups = Callable[[list[Group], int], None]


def _work(attempt: SampleRequest) -> int:
    return len(attempt.prompt.token_ids) + len(attempt.seeds) * attempt.prompt.max_new_tokens


def divide(attempts: Sequence[SampleRequest], loads: Sequence[int]) -> list[list[SampleRequest]]:
    """Each goes to the replica that would then have the least, given what they have already."""
    heap = sorted((load, index) for index, load in enumerate(loads))
    shares: list[list[SampleRequest]] = [[] for _ in loads]
    for attempt in attempts:
        load, index = heap[0]
        shares[index].append(attempt)
        heapq.heapreplace(heap, (load + _work(attempt), index))
    return [
        shares[index] for index in sorted(range(len(loads)), key=loads.__getitem__) if shares[index]
    ]


def _sendable(share: list[SampleRequest]) -> list[list[SampleRequest]]:
    """In parts whose images fit in a message."""
    sizes = itertools.accumulate(len(attempt.prompt.images or b"") for attempt in share)
    parts = itertools.groupby(zip(share, sizes, strict=True), lambda pair: pair[1] >> 27)
    return [[attempt for attempt, _ in part] for _, part in parts]


class Sampler:
    """If `exact`, no loss changes a batch, whose shape decides the low bits: a share has a replica
    to itself, and one that was broken off is sampled again whole.
    """

    def __init__(self, pool: Pool[RolloutClient], turn: PhaseGuard, *, exact: bool) -> None:
        self.pool, self._turn, self.exact = pool, turn, exact
        self._shares = pool.size
        # Gives the current weights to replicas that lack them.
        self.catch_up: Callable[[], Awaitable[None]] | None = None

    def _serving(self, version: int) -> list[Peer]:
        return [peer for peer, own in self.pool.members.items() if own.version >= version]

    async def generate(
        self,
        attempts: Sequence[SampleRequest],
        sampling: Sampling,
        listener: Callable[[], OnGroups],
    ) -> None:
        """`listener` makes what takes the groups of one share."""
        loads = [self.pool.outstanding[peer] for peer in self._serving(sampling.version)]
        # It grows with the replicas that are really there, and no loss changes it.
        self._shares = max(self._shares, len(loads))
        loads = [0] * self._shares if self.exact else loads or [0]
        shares = [part for share in divide(attempts, loads) for part in _sendable(share)]
        await together(self._sample(share, sampling, listener()) for share in shares)

    async def answer(
        self, attempts: Sequence[SampleRequest], sampling: Sampling
    ) -> list[Trajectory]:
        """In the order of the attempts' groups and their seeds."""
        groups: list[Group] = []
        await self.generate(attempts, sampling, lambda: lambda ended, _: groups.extend(ended))
        groups.sort(key=lambda group: group.request.group)
        return [trajectory for group in groups for trajectory in group.trajectories]

    async def converse(
        self, homes: Mapping[int, Sequence[SampleRequest]], sampling: Sampling, on_groups: OnGroups
    ) -> None:
        """While the replicas stay, each home is on the same one, which has its earlier turns."""
        self._shares = max(self._shares, len(self._serving(sampling.version)))
        shares: dict[int, list[SampleRequest]] = {}
        count = self._shares if self.exact else len(self._serving(sampling.version)) or 1
        for home, attempts in homes.items():
            shares.setdefault(home % count, []).extend(attempts)
        await together(self._sample(own, sampling, on_groups, at) for at, own in shares.items())

    async def _choose(self, version: int, home: int | None) -> Peer:
        def free() -> list[Peer]:
            peers = self._serving(version)
            peers = [peers[home % len(peers)]] if peers and home is not None else peers
            return [peer for peer in peers if not (self.exact and self.pool.outstanding[peer])]

        async def nudge() -> None:
            if self.catch_up and not self._serving(version):
                await self.catch_up()

        await self.pool.wait(free, nudge)
        return min(free(), key=self.pool.outstanding.__getitem__)

    async def _sample(
        self,
        share: list[SampleRequest],
        sampling: Sampling,
        on_groups: OnGroups,
        home: int | None = None,
    ) -> None:
        missing = {attempt.group: attempt for attempt in share}

        def on_ended(groups: list[Group]) -> None:
            if new := [group for group in groups if missing.pop(group.request.group, None)]:
                on_groups(new, len(missing))

        while missing:
            asked = share if self.exact else list(missing.values())
            with self.pool.lend(
                await self._choose(sampling.version, home), sum(map(_work, asked))
            ) as replica:
                try:
                    async with self._turn():
                        with span("sample", prompts=len(asked), policy_version=sampling.version):
                            await replica.generate(asked, sampling, on_ended)
                except ServiceError as error:
                    if error.code is grpc.StatusCode.FAILED_PRECONDITION and self.catch_up:
                        # An update of its weights was broken off.
                        replica.version = RolloutClient.NO_VERSION
                    elif not await error.is_loss():
                        raise
