"""Playing prompts: sampling, and scoring each group as soon as it ends."""

from collections.abc import Iterator, Sequence

from quartet.batch import Floats
from quartet_coordinator.clients.reference import ReferenceClient
from quartet_coordinator.clients.rollout import RolloutClient
from quartet_coordinator.clients.scoring import Scorers
from quartet_coordinator.concurrency import task_group, together
from quartet_coordinator.metrics import Stopwatch
from quartet_coordinator.types import Attempt, Episode, Group

# Groups that end at once share their calls, which a model runs faster, up to this size.
_CALL_SAMPLES, _CALL_TOKENS = 64, 1 << 16


def _calls(groups: Sequence[Group]) -> Iterator[list[Group]]:
    call: list[Group] = []
    samples = tokens = 0
    for group in groups:
        prompt = len(group.attempt.prompt.token_ids)
        size = sum(prompt + len(trajectory.token_ids) for trajectory in group.trajectories)
        samples, tokens = samples + len(group.trajectories), tokens + size
        if call and (samples > _CALL_SAMPLES or tokens > _CALL_TOKENS):
            yield call
            call, samples, tokens = [], len(group.trajectories), size
        call.append(group)
    yield call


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

        async with task_group() as tasks:

            def on_groups(groups: list[Group]) -> None:
                for call in _calls(groups):
                    tasks.create_task(judge(call))

            await together(
                replica.generate(attempts[i::count], temperature, stops, version, on_groups)
                for i, replica in enumerate(self._replicas)
            )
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
