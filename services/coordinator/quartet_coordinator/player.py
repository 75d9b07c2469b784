"""Playing prompts: sampling, and scoring each group as soon as it ends."""

import contextvars
from collections import Counter
from collections.abc import Sequence

from quartet.batch import Floats
from quartet.errors import QuartetError
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.clients.reference import ReferenceClient
from quartet_coordinator.clients.rollout import Sampling
from quartet_coordinator.clients.samplers import OnGroups
from quartet_coordinator.concurrency import task_group, together
from quartet_coordinator.metrics import Stopwatch
from quartet_coordinator.plan import Plan
from quartet_coordinator.team import Team
from quartet_coordinator.types import Attempt, Episode, Group

# Groups that end at once share their calls, which a model runs faster, up to this many samples.
_CALL_SAMPLES = 64
# Each call has a fixed cost, so in a step of many more groups than this, a few wait for each other.
_CALLS_PER_STEP = 128


class Player:
    def __init__(self, plan: Plan, team: Team, queues: Counter[str]) -> None:
        # Where only some responses are trained on, the frozen models get only those, later.
        self._reinforces = bool(ALGORITHMS[plan.config.algorithm].estimate)
        self.queues = queues
        self._team = team
        self._stops = list(plan.dataset.encoder.stop_texts), plan.config.rollout.stop

    async def play(
        self,
        attempts: Sequence[Attempt],
        temperature: float,
        version: int,
        *,
        to_train: bool = False,
        stopwatch: Stopwatch | None = None,
    ) -> list[Episode]:
        """Those that could be scored, by group id and seed, however they arrived."""
        episodes: list[Episode] = []
        played = sum(len(attempt.seeds) for attempt in attempts)
        self.queues.update(sampling=played)
        context = contextvars.copy_context()

        async def judge(groups: list[Group]) -> None:
            episodes.extend(await self._judge(groups, to_train))
            self.queues["scoring"] -= sum(len(group.trajectories) for group in groups)

        def listener() -> OnGroups:
            waiting: list[Group] = []

            def on_groups(groups: list[Group], to_come: int) -> None:
                most = max(1, _CALL_SAMPLES // len(groups[0].trajectories))
                least = min(most, len(attempts) // _CALLS_PER_STEP or 1)
                ended = sum(len(group.trajectories) for group in groups)
                self.queues.update(sampling=-ended, scoring=ended)
                waiting.extend(groups)
                while waiting and (len(waiting) >= least or not to_come):
                    call, waiting[:] = waiting[:most], waiting[most:]
                    tasks.create_task(judge(call), context=context.copy())

            return on_groups

        async with task_group() as tasks:
            sampling = Sampling(temperature, *self._stops, version)
            await self._team.samplers.generate(attempts, sampling, listener)
            if stopwatch:
                stopwatch.lap("sample")
        if stopwatch:
            stopwatch.lap("score")
        if 2 * len(episodes) < played:
            raise QuartetError(
                f"{played - len(episodes)} of {played} episodes could not be scored; "
                "logs/coordinator.log has the causes"
            )
        return sorted(episodes, key=lambda episode: episode.group)

    async def _judge(self, groups: list[Group], to_train: bool) -> list[Episode]:
        played = [(g.attempt, trajectory) for g in groups for trajectory in g.trajectories]

        async def logprobs(model: ReferenceClient | None) -> Sequence[Floats | None]:
            return (
                await model.logprobs(groups)
                if model and to_train and self._reinforces
                else [None] * len(played)
            )

        async with task_group() as tasks:
            scores = tasks.create_task(
                (self._team.scorers if to_train else self._team.examiners).score(groups)
            )
            frozen = await together(map(logprobs, (self._team.reference, self._team.teacher)))
        return [
            Episode(attempt.group, attempt.prompt, trajectory, score, *own)
            for (attempt, trajectory), score, *own in zip(
                played, scores.result(), *frozen, strict=True
            )
            if score is not None
        ]
