"""Batching of many episodes' turns into calls to the samplers.

If the samplers are exact, a batch waits for every episode's turn, so timing cannot change it.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from quartet.batch import Ints
from quartet.client.rollout import Sampling
from quartet.client.sampler import Sampler
from quartet.client.types import Group, Prompt, SampleRequest, Trajectory
from quartet.concurrency import task_group

# After this silence a batch leaves without the other episodes, which may be waiting for its turns.
_PATIENCE_SECONDS = 1


class Caller(Protocol):
    waiting: int  # This many of its calls have not been answered yet.


@dataclass(frozen=True, eq=False)
class TurnRequest:
    caller: Caller
    order: tuple[int, ...]  # This sort key begins with the group.
    sampling: Sampling
    ids: Ints
    continues: int
    max_new_tokens: int
    seed: int
    answer: asyncio.Future[Trajectory] = field(default_factory=asyncio.Future)


class TurnBatcher:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._pending: list[TurnRequest] = []
        self._awaited: set[Caller] = set()  # The next batch waits for these.
        self._active: set[Caller] = set()
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def expecting(self, caller: Caller) -> Iterator[None]:
        self._active.add(caller)
        self._awaited.add(caller)
        try:
            yield
        finally:
            self._active.discard(caller)
            self._awaited.discard(caller)
            self._changed.set()

    def notify(self) -> None:
        """Notes that an episode has made progress, which extends the wait for the next batch."""
        self._changed.set()

    async def sample(self, request: TurnRequest) -> Trajectory:
        self._pending.append(request)
        self._awaited.discard(request.caller)
        self._changed.set()
        return await request.answer

    async def _gather(self) -> list[TurnRequest]:
        while not self._pending or (self._sampler.exact and self._awaited):
            self._changed.clear()
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS if self._pending else None):
                    await self._changed.wait()
            except TimeoutError:
                if not self._changed.is_set():
                    self._awaited = {caller for caller in self._awaited if caller.waiting}
        batch, self._pending = self._pending, []
        return sorted((turn for turn in batch if not turn.answer.done()), key=lambda t: t.order)

    async def run(self) -> None:
        async with task_group() as tasks:
            while True:
                batch, held = await self._gather(), list[tuple[TurnRequest, Trajectory]]()
                for sampling in dict.fromkeys(request.sampling for request in batch):
                    same_sampling = [request for request in batch if request.sampling == sampling]
                    if self._sampler.exact:
                        await self._sample(same_sampling, held)
                    else:
                        tasks.create_task(self._sample(same_sampling, None))
                asking = {request.caller for request in self._pending}
                self._awaited |= {request.caller for request, _ in held} & self._active - asking
                for pair in held:
                    _deliver(*pair)

    async def _sample(
        self, batch: Sequence[TurnRequest], held: list[tuple[TurnRequest, Trajectory]] | None
    ) -> None:
        """Delivers each answer as it ends, or else adds it to `held`."""
        # Turns of one group with the same ids, as first turns have, share their prompt.
        by_prompt: dict[tuple[int, bytes, int, int], list[TurnRequest]] = {}
        for turn in batch:
            key = turn.order[0], turn.ids.tobytes(), turn.continues, turn.max_new_tokens
            by_prompt.setdefault(key, []).append(turn)
        sharing, by_group = list(by_prompt.values()), dict[int, list[SampleRequest]]()
        for number, turns in enumerate(sharing):
            prompt = Prompt.of_ids(turns[0].ids, turns[0].max_new_tokens)
            request = SampleRequest(number, prompt, [t.seed for t in turns], turns[0].continues)
            by_group.setdefault(turns[0].order[0], []).append(request)

        def on_groups(groups: list[Group], to_come: int) -> None:
            for group in groups:
                for pair in zip(sharing[group.request.group], group.trajectories, strict=True):
                    if held is None:
                        _deliver(*pair)
                    else:
                        held.append(pair)

        await self._sampler.converse(by_group, batch[0].sampling, on_groups)
        if held:
            held.sort(key=lambda pair: pair[0].order)


def _deliver(request: TurnRequest, trajectory: Trajectory) -> None:
    if not request.answer.done():
        request.answer.set_result(trajectory)
