"""The turns of many episodes, gathered into calls to the samplers.

Where samplers are exact, a wave waits for every episode's turn, so that no batch depends on timing.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from quartet.batch import Ints
from quartet.client.rollout import Sampling
from quartet.client.sampler import Sampler
from quartet.client.types import Group, Prompt, SampleRequest, Trajectory
from quartet.concurrency import task_group

# After so much silence a wave leaves without the rest, which may be waiting for those in it.
_PATIENCE_SECONDS = 1


class Caller(Protocol):
    waiting: int  # its calls that the coordinator has yet to answer


@dataclass(frozen=True, eq=False)
class Request:
    speaker: Caller
    order: tuple[int, ...]  # it begins with the group
    sampling: Sampling
    ids: Ints
    continues: int
    max_new_tokens: int
    seed: int
    answer: asyncio.Future[Trajectory] = field(default_factory=asyncio.Future)


class TurnBatcher:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._asked: list[Request] = []
        self._missing: set[Caller] = set()  # those that the next wave waits for
        self._present: set[Caller] = set()
        self._changed = asyncio.Event()

    @contextlib.contextmanager
    def expecting(self, speaker: Caller) -> Iterator[None]:
        self._present.add(speaker)
        self._missing.add(speaker)
        try:
            yield
        finally:
            self._present.discard(speaker)
            self._missing.discard(speaker)
            self._changed.set()

    def notify(self) -> None:
        """An episode has been heard from."""
        self._changed.set()

    async def sample(self, request: Request) -> Trajectory:
        self._asked.append(request)
        self._missing.discard(request.speaker)
        self._changed.set()
        return await request.answer

    async def _gather(self) -> list[Request]:
        while not self._asked or (self._sampler.exact and self._missing):
            self._changed.clear()
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS if self._asked else None):
                    await self._changed.wait()
            except TimeoutError:
                if not self._changed.is_set():
                    self._missing = {speaker for speaker in self._missing if speaker.waiting}
        wave, self._asked = self._asked, []
        return sorted((own for own in wave if not own.answer.done()), key=lambda own: own.order)

    async def run(self) -> None:
        async with task_group() as tasks:
            while True:
                wave, held = await self._gather(), list[tuple[Request, Trajectory]]()
                for sampling in dict.fromkeys(request.sampling for request in wave):
                    alike = [request for request in wave if request.sampling == sampling]
                    if self._sampler.exact:
                        await self._sample(alike, held)
                    else:
                        tasks.create_task(self._sample(alike, None))
                asking = {request.speaker for request in self._asked}
                self._missing |= {request.speaker for request, _ in held} & self._present - asking
                for pair in held:
                    _deliver(*pair)

    async def _sample(
        self, wave: Sequence[Request], held: list[tuple[Request, Trajectory]] | None
    ) -> None:
        """Turns of one group with the same ids, as first turns have, share their prompt."""
        twins: dict[tuple[int, bytes, int, int], list[Request]] = {}
        for own in wave:
            key = own.order[0], own.ids.tobytes(), own.continues, own.max_new_tokens
            twins.setdefault(key, []).append(own)
        parts, homes = list(twins.values()), dict[int, list[SampleRequest]]()
        for number, (first, *_) in enumerate(parts):
            prompt = Prompt.of_ids(first.ids, first.max_new_tokens)
            attempt = SampleRequest(
                number, prompt, [own.seed for own in parts[number]], first.continues
            )
            homes.setdefault(first.order[0], []).append(attempt)

        def on_groups(groups: list[Group], to_come: int) -> None:
            pairs = (zip(parts[own.request.group], own.trajectories, strict=True) for own in groups)
            for pair in itertools.chain(*pairs):
                _deliver(*pair) if held is None else held.append(pair)

        await self._sampler.converse(homes, wave[0].sampling, on_groups)
        if held:
            held.sort(key=lambda pair: pair[0].order)


def _deliver(request: Request, trajectory: Trajectory) -> None:
    if not request.answer.done():
        request.answer.set_result(trajectory)
