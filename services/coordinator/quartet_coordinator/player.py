"""Playing prompts: sampling, and scoring each group as soon as it ends."""

from collections.abc import Sequence

from quartet.batch import Floats
from quartet_coordinator.clients.reference import ReferenceClient
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.scoring import Scorers
from quartet_coordinator.concurrency import task_group, together
from quartet_coordinator.metrics import Stopwatch
from quartet_coordinator.types import Attempt, Episode, Group

# Groups that end at once share their calls, which a model runs faster, up to this many samples.
_CALL_SAMPLES = 64
# Each call has a fixed cost, so in a step of many more groups than this, a few wait for each other.
_CALLS_PER_STEP = 128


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
        """The episodes in the order of their groups' ids and their seeds, however they arrived."""
        episodes: list[Episode] = []
        count, stops = len(self._replicas), self._stop_token_ids

        async def judge(groups: list[Group]) -> None:
            episodes.extend(await self._judge(groups, reference))

        async def sample(replica: RolloutClient, share: Sequence[Attempt]) -> None:
            most = max(1, _CALL_SAMPLES // len(share[0].seeds))
            least = min(most, len(attempts) // _CALLS_PER_STEP or 1)
            waiting: list[Group] = []
            remaining = len(share)

            def on_groups(groups: list[Group]) -> None:
                nonlocal remaining
                waiting.extend(groups)
                while waiting and len(waiting) >= min(least, remaining):
                    call, waiting[:] = waiting[:most], waiting[most:]
                    remaining -= len(call)
                    tasks.create_task(judge(call))

            await replica.generate(share, temperature, stops, version, on_groups)

        async with task_group() as tasks:
            shares = [(replica, attempts[i::count]) for i, replica in enumerate(self._replicas)]
            await together(sample(replica, share) for replica, share in shares if share)
            if stopwatch:
                stopwatch.lap("sample")
        if stopwatch:
            stopwatch.lap("score")
        return sorted(episodes, key=lambda episode: episode.group)

    async def _judge(self, groups: list[Group], reference: ReferenceClient | None) -> list[Episode]:
        played = [(g.attempt, trajectory) for g in groups for trajectory in g.trajectories]
        logprobs: Sequence[Floats | None] = [None] * len(played)
        async with task_group() as tasks:
            scores = tasks.create_task(self._scorers.score(groups))
            if reference:
                logprobs = await reference.logprobs(groups)
        return [
            Episode(attempt.group, attempt.prompt, trajectory, score, own)
            for (attempt, trajectory), score, own in zip(
                played, scores.result(), logprobs, strict=True
            )
        ]
