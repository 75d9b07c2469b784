"""Dividing prompts among the rollout replicas, and resending those of a replica that is lost."""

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

# It gets the groups that have just finished, and how many of their share are still to come.
OnGroups = Callable[[list[Group], int], None]


def _work(request: SampleRequest) -> int:
    return len(request.prompt.token_ids) + len(request.seeds) * request.prompt.max_new_tokens


def divide(requests: Sequence[SampleRequest], loads: Sequence[int]) -> list[list[SampleRequest]]:
    """Gives each request to the replica with the least work, starting from their `loads`."""
    heap = sorted((load, index) for index, load in enumerate(loads))
    shares: list[list[SampleRequest]] = [[] for _ in loads]
    for request in requests:
        load, index = heap[0]
        shares[index].append(request)
        heapq.heapreplace(heap, (load + _work(request), index))
    return [
        shares[index] for index in sorted(range(len(loads)), key=loads.__getitem__) if shares[index]
    ]


def _split_by_image_size(share: list[SampleRequest]) -> list[list[SampleRequest]]:
    """Splits a share into parts whose images fit in one message."""
    sizes = itertools.accumulate(len(request.prompt.images or b"") for request in share)
    parts = itertools.groupby(zip(share, sizes, strict=True), lambda pair: pair[1] >> 27)
    return [[request for request, _ in part] for _, part in parts]


class Sampler:
    """A batch's shape decides the low bits of its results. With `exact`, losing a replica changes
    no batch: each share has a replica to itself, and an interrupted one is sampled again in full.
    """

    def __init__(
        self,
        pool: Pool[RolloutClient],
        guard: PhaseGuard,
        catch_up: Callable[[], Awaitable[None]] | None,
        *,
        exact: bool,
    ) -> None:
        """`catch_up` sends the current weights to the replicas that lack them."""
        self.pool, self._guard, self._catch_up, self.exact = pool, guard, catch_up, exact
        self._shares = pool.size

    def _serving(self, version: int) -> list[Peer]:
        return [peer for peer, replica in self.pool.members.items() if replica.version >= version]

    async def generate(
        self,
        requests: Sequence[SampleRequest],
        sampling: Sampling,
        listener: Callable[[], OnGroups],
    ) -> None:
        """`listener` is called once for each share, and returns the callback for its groups."""
        loads = [self.pool.outstanding[peer] for peer in self._serving(sampling.version)]
        # It grows with the replicas that are really there, and no loss changes it.
        self._shares = max(self._shares, len(loads))
        loads = [0] * self._shares if self.exact else loads or [0]
        shares = [part for share in divide(requests, loads) for part in _split_by_image_size(share)]
        await together(self._sample(share, sampling, listener()) for share in shares)

    async def answer(
        self, requests: Sequence[SampleRequest], sampling: Sampling
    ) -> list[Trajectory]:
        """Returns the trajectories, ordered by their requests' group ids and seeds."""
        groups: list[Group] = []
        await self.generate(requests, sampling, lambda: lambda ended, _: groups.extend(ended))
        groups.sort(key=lambda group: group.request.group)
        return [trajectory for group in groups for trajectory in group.trajectories]

    async def converse(
        self, homes: Mapping[int, Sequence[SampleRequest]], sampling: Sampling, on_groups: OnGroups
    ) -> None:
        """Sends requests with the same home to the same replica, which has their turns cached."""
        self._shares = max(self._shares, len(self._serving(sampling.version)))
        shares: dict[int, list[SampleRequest]] = {}
        count = self._shares if self.exact else len(self._serving(sampling.version)) or 1
        for home, requests in homes.items():
            shares.setdefault(home % count, []).extend(requests)
        await together(
            self._sample(share, sampling, on_groups, home) for home, share in shares.items()
        )

    async def _choose(self, version: int, home: int | None) -> Peer:
        def free() -> list[Peer]:
            peers = self._serving(version)
            peers = [peers[home % len(peers)]] if peers and home is not None else peers
            return [peer for peer in peers if not (self.exact and self.pool.outstanding[peer])]

        async def nudge() -> None:
            if self._catch_up and not self._serving(version):
                await self._catch_up()

        await self.pool.wait(free, nudge)
        return min(free(), key=self.pool.outstanding.__getitem__)

    async def _sample(
        self,
        share: list[SampleRequest],
        sampling: Sampling,
        on_groups: OnGroups,
        home: int | None = None,
    ) -> None:
        missing = {request.group: request for request in share}

        def on_ended(groups: list[Group]) -> None:
            if new := [group for group in groups if missing.pop(group.request.group, None)]:
                on_groups(new, len(missing))

        while missing:
            asked = share if self.exact else list(missing.values())
            with self.pool.lend(
                await self._choose(sampling.version, home), sum(map(_work, asked))
            ) as replica:
                try:
                    async with self._guard():
                        with span("sample", prompts=len(asked), policy_version=sampling.version):
                            await replica.generate(asked, sampling, on_ended)
                except ServiceError as error:
                    if error.code is grpc.StatusCode.FAILED_PRECONDITION and self._catch_up:
                        # An update of its weights was broken off.
                        replica.version = RolloutClient.NO_VERSION
                    elif not await error.is_loss():
                        raise
