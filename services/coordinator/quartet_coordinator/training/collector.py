"""Playing prompts: sampling, and scoring each group as soon as it ends."""

import contextvars
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from quartet.batch import Floats
from quartet.client.reference import ReferenceClient
from quartet.client.rollout import Sampling
from quartet.client.sampler import OnGroups
from quartet.client.types import Group, SampleRequest, Tokens
from quartet.concurrency import task_group, together
from quartet.errors import QuartetError
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.environments.runner import EnvironmentRunner, EpisodeStats
from quartet_coordinator.metrics.step import Stopwatch, count_episodes
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.scoring.scorers import CALL_SAMPLES, Scorers
from quartet_coordinator.types import Rollout

# Each call has a fixed cost, so in a step of many more groups than this, a few wait for each other.
_CALLS_PER_STEP = 128


class RolloutCollector:
    def __init__(self, plan: Preflight, team: Services, queues: Counter[str]) -> None:
        # Where only some responses are trained on, the frozen models get only those, later.
        self._reinforces = bool(ALGORITHMS[plan.config.algorithm].estimate)
        self.queues = queues
        self._team, self._most_lost = team, plan.config.environment.max_failure_share
        self._stops = tuple(plan.dataset.encoder.stop_texts), tuple(plan.config.rollout.stop)

    async def play(
        self,
        attempts: Sequence[SampleRequest],
        temperature: float,
        version: int,
        *,
        to_train: bool = False,
        stopwatch: Stopwatch | None = None,
        tally: EpisodeStats | None = None,
        empty: Counter[int] | None = None,
    ) -> list[Rollout]:
        """Returns the episodes that could be scored, ordered by group id, role and seed.

        `empty` counts, by group id, the episodes that ended before the policy had a turn. Any
        other episode that is missing has failed.
        """
        played = sum(len(attempt.seeds) for attempt in attempts)
        self.queues.update(sampling=played)
        sampling = Sampling(temperature, *self._stops, version)
        clock, tally = stopwatch or Stopwatch(), tally or EpisodeStats()
        empty = Counter() if empty is None else empty
        if director := self._team.director:
            episodes = await self._in_environments(
                director, attempts, sampling, to_train, tally, empty
            )
            clock.lap("sample")
        else:
            episodes = await self._in_one_turn(attempts, sampling, to_train, clock)
        lost = played - count_episodes(episodes) - empty.total()
        if not (episodes or lost):
            raise QuartetError(
                f"in {played} episodes, no chat that is trained got an answer from the policy"
                + "; they reached environment.max_tokens or the model's context first"
                * bool(tally.counts["at_limit/tokens"])
            )
        if lost > self._most_lost * played or not episodes:
            fate = f"were lost. The last was in {tally.last_cause}\n" if tally.last_cause else ""
            raise QuartetError(
                f"{lost} of {played} episodes {fate or 'could not be scored; '}"
                "logs/coordinator.log has the causes"
            )
        return sorted(episodes, key=lambda episode: episode.group)

    def _scorers(self, to_train: bool) -> Scorers:
        return self._team.scorers if to_train else self._team.examiners

    async def _in_environments(
        self,
        director: EnvironmentRunner,
        attempts: Sequence[SampleRequest],
        sampling: Sampling,
        to_train: bool,
        tally: EpisodeStats,
        empty: Counter[int],
    ) -> list[Rollout]:
        async def play(attempt: SampleRequest) -> list[Rollout]:
            of_group = EpisodeStats(records=tally.records)
            episodes = await director.play(scene, attempt, self._scorers(to_train), of_group)
            empty[attempt.group] = of_group.counts["empty"]
            tally.counts.update(of_group.counts)
            tally.last_cause = of_group.last_cause or tally.last_cause
            self.queues["sampling"] -= len(attempt.seeds)
            frozen = await self._frozen_logprobs([own.tokens for own in episodes], to_train)
            return [
                replace(episode, reference_logprobs=reference, teacher_logprobs=teacher)
                for episode, reference, teacher in zip(episodes, *frozen, strict=True)
            ]

        async with director.scene(sampling, self._team.scorers, held_out=not to_train) as scene:
            return [episode for group in await together(map(play, attempts)) for episode in group]

    async def _in_one_turn(
        self,
        attempts: Sequence[SampleRequest],
        sampling: Sampling,
        to_train: bool,
        clock: Stopwatch,
    ) -> list[Rollout]:
        """What the environment `single_turn` gives, without the way through a worker."""
        episodes: list[Rollout] = []
        context = contextvars.copy_context()

        async def judge(groups: list[Group]) -> None:
            episodes.extend(await self._judge(groups, to_train))
            self.queues["scoring"] -= sum(len(group.trajectories) for group in groups)

        def listener() -> OnGroups:
            waiting: list[Group] = []

            def on_groups(groups: list[Group], to_come: int) -> None:
                # Groups that end at once share their calls, which a model runs faster.
                most = max(1, CALL_SAMPLES // len(groups[0].trajectories))
                least = min(most, len(attempts) // _CALLS_PER_STEP or 1)
                ended = sum(len(group.trajectories) for group in groups)
                self.queues.update(sampling=-ended, scoring=ended)
                waiting.extend(groups)
                while waiting and (len(waiting) >= least or not to_come):
                    call, waiting[:] = waiting[:most], waiting[most:]
                    tasks.create_task(judge(call), context=context.copy())

            return on_groups

        async with task_group() as tasks:
            await self._team.sampler.generate(attempts, sampling, listener)
            clock.lap("sample")
        clock.lap("score")
        return episodes

    async def _frozen_logprobs(
        self, sequences: Sequence[Tokens], to_train: bool
    ) -> list[Sequence[Floats | None]]:
        """The reference's and the teacher's."""

        async def logprobs(model: ReferenceClient | None) -> Sequence[Floats | None]:
            if model and sequences and to_train and self._reinforces:
                return await model.logprobs(sequences)
            return [None] * len(sequences)

        return await together(map(logprobs, (self._team.reference, self._team.teacher)))

    async def _judge(self, groups: list[Group], to_train: bool) -> list[Rollout]:
        played = [(g.request, trajectory) for g in groups for trajectory in g.trajectories]
        async with task_group() as tasks:
            scores = tasks.create_task(self._scorers(to_train).score(groups))
            sequences = [attempt.prompt.answered(own) for attempt, own in played]
            frozen = await self._frozen_logprobs(sequences, to_train)
        return [
            Rollout(attempt.group, attempt.prompt, trajectory, score, reference, teacher)
            for (attempt, trajectory), score, reference, teacher in zip(
                played, scores.result(), *frozen, strict=True
            )
            if score is not None
        ]
