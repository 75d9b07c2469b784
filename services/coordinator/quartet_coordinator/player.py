"""Playing prompts: sampling, and scoring each group as soon as it ends."""

import asyncio
from collections.abc import Sequence

from quartet.batch import Floats
from quartet_coordinator.clients.reference import ReferenceClient
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.scoring import Scorers
from quartet_coordinator.concurrency import task_group, together
from quartet_coordinator.metrics import Stopwatch
from quartet_coordinator.types import Attempt, Episode, Trajectory


class Player:
    def __init__(
        self, replicas: Sequence[RolloutClient], scorers: Scorers, stop_token_ids: Sequence[int]
    ) -> None:
        self._replicas = replicas
        self._scorers = scorers
        self._stop_token_ids = stop_token_ids

    async def play(
        self,
        attempts: Sequence[Attempt],
        temperature: float,
        version: int,
        reference: ReferenceClient | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> list[Episode]:
        """The episodes in the order of the attempts and their seeds, however they arrived."""
        groups: dict[int, asyncio.Task[list[Episode]]] = {}
        count = len(self._replicas)
        async with task_group() as tasks:

            def on_group(attempt: Attempt, trajectories: list[Trajectory]) -> None:
                groups[attempt.group] = tasks.create_task(
                    self._judge(attempt, trajectories, reference)
                )

            await together(
                replica.generate(
                    attempts[i::count], temperature, self._stop_token_ids, version, on_group
                )
                for i, replica in enumerate(self._replicas)
            )
            if stopwatch:
                stopwatch.lap("sample")
        if stopwatch:
            stopwatch.lap("score")
        return [episode for attempt in attempts for episode in groups[attempt.group].result()]

    async def _judge(
        self, attempt: Attempt, trajectories: list[Trajectory], reference: ReferenceClient | None
    ) -> list[Episode]:
        logprobs: Sequence[Floats | None] = [None] * len(trajectories)
        async with task_group() as tasks:
            scores = tasks.create_task(self._scorers.score(attempt, trajectories))
            if reference:
                logprobs = await reference.logprobs(attempt, trajectories)
        return [
            Episode(attempt.group, attempt.prompt, *parts)
            for parts in zip(trajectories, scores.result(), logprobs, strict=True)
        ]
