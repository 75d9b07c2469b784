"""Collecting rollouts: sampling responses, and scoring each group as soon as it ends."""

import contextvars
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from quartet.batch import Floats
from quartet.client.reference import ReferenceClient
from quartet.client.rollout import Sampling
from quartet.client.sampler import OnGroups, Sampler
from quartet.client.types import Group, SampleRequest, Tokens, joined
from quartet.concurrency import task_group, together
from quartet.errors import QuartetError
from quartet_coordinator.environments.runner import EnvironmentRunner, EpisodeStats
from quartet_coordinator.metrics.step import Stopwatch, count_episodes
from quartet_coordinator.scoring.scorers import CALL_SAMPLES, Scorers
from quartet_coordinator.types import Rollout

# Each call has a fixed cost, so in a step of many more groups than this, a few wait for each other.
_CALLS_PER_STEP = 128
_AT_LIMIT = "; they reached environment.max_tokens or the model's context first"


@dataclass
class RolloutCollector:
    sampler: Sampler
    runner: EnvironmentRunner | None
    scorers: Scorers
    eval_scorers: Scorers
    frozen: tuple[ReferenceClient | None, ReferenceClient | None]  # the reference and the teacher
    _: KW_ONLY
    stop_token_ids: Sequence[int]
    stop_strings: Sequence[str]
    max_failure_share: float
    queues: Counter[str]  # how many rollouts wait at each stage

    async def collect(
        self,
        requests: Sequence[SampleRequest],
        temperature: float,
        version: int,
        *,
        to_train: bool = False,
        stopwatch: Stopwatch | None = None,
        stats: EpisodeStats | None = None,
        empty: Counter[int] | None = None,
    ) -> list[Rollout]:
        """Returns the rollouts that could be scored, ordered by group id, role and seed.

        `empty` counts, by group id, the episodes that ended before the policy had a turn, or to
        which no scorer applies. Any other episode that is missing has failed.
        """
        expected = sum(len(request.seeds) for request in requests)
        self.queues.update(sampling=expected)
        sampling = Sampling(temperature, self.stop_token_ids, self.stop_strings, version)
        clock, stats = stopwatch or Stopwatch(), stats or EpisodeStats()
        empty = Counter() if empty is None else empty
        if runner := self.runner:
            rollouts = await self._in_environments(
                runner, requests, sampling, to_train, stats, empty
            )
            clock.lap("sample")
        else:
            rollouts = await self._in_one_turn(requests, sampling, to_train, clock, empty)
            stats.counts["unscored"] += empty.total()
        lost = expected - count_episodes(rollouts) - empty.total()
        if not (rollouts or lost or stats.counts["unscored"]):
            raise QuartetError(
                f"in {expected} episodes, no chat that is trained got an answer from the policy"
                + (_AT_LIMIT if stats.counts["at_limit/tokens"] else "")
            )
        if lost > self.max_failure_share * expected or (lost and not rollouts):
            fate = f"were lost. The last was in {stats.last_cause}\n" if stats.last_cause else ""
            raise QuartetError(
                f"{lost} of {expected} episodes {fate or 'could not be scored; '}"
                "logs/coordinator.log has the causes"
            )
        return sorted(rollouts, key=lambda rollout: rollout.group)

    def _scorers(self, to_train: bool) -> Scorers:
        return self.scorers if to_train else self.eval_scorers

    async def _in_environments(
        self,
        runner: EnvironmentRunner,
        requests: Sequence[SampleRequest],
        sampling: Sampling,
        to_train: bool,
        stats: EpisodeStats,
        empty: Counter[int],
    ) -> list[Rollout]:
        async def run(request: SampleRequest) -> list[Rollout]:
            group_stats = EpisodeStats(records=stats.records)
            rollouts = await runner.collect(context, request, self._scorers(to_train), group_stats)
            empty[request.group] = group_stats.counts["empty"] + group_stats.counts["unscored"]
            stats.counts.update(group_stats.counts)
            stats.last_cause = group_stats.last_cause or stats.last_cause
            self.queues["sampling"] -= len(request.seeds)
            frozen = await self._frozen_logprobs([r.tokens for r in rollouts], sampling, to_train)
            return [
                replace(rollout, reference_logprobs=reference, teacher_logprobs=teacher)
                for rollout, reference, teacher in zip(rollouts, *frozen, strict=True)
            ]

        async with runner.context(sampling, self.scorers, held_out=not to_train) as context:
            return [rollout for group in await together(map(run, requests)) for rollout in group]

    async def _in_one_turn(
        self,
        requests: Sequence[SampleRequest],
        sampling: Sampling,
        to_train: bool,
        clock: Stopwatch,
        empty: Counter[int],
    ) -> list[Rollout]:
        """Gives what the environment `single_turn` would, without going through a worker."""
        rollouts: list[Rollout] = []
        context = contextvars.copy_context()

        async def score(groups: list[Group]) -> None:
            rollouts.extend(await self._score(groups, sampling, to_train, empty))
            self.queues["scoring"] -= sum(len(group.trajectories) for group in groups)

        def listener() -> OnGroups:
            waiting: list[Group] = []

            def on_groups(groups: list[Group], to_come: int) -> None:
                # Groups that end at once share their calls, which a model runs faster.
                most = max(1, CALL_SAMPLES // len(groups[0].trajectories))
                least = min(most, len(requests) // _CALLS_PER_STEP or 1)
                ended = sum(len(group.trajectories) for group in groups)
                self.queues.update(sampling=-ended, scoring=ended)
                waiting.extend(groups)
                while waiting and (len(waiting) >= least or not to_come):
                    call, waiting[:] = waiting[:most], waiting[most:]
                    tasks.create_task(score(call), context=context.copy())

            return on_groups

        async with task_group() as tasks:
            await self.sampler.generate(requests, sampling, listener)
            clock.lap("sample")
        clock.lap("score")
        return rollouts

    async def _frozen_logprobs(
        self, sequences: Sequence[Tokens], sampling: Sampling, to_train: bool
    ) -> list[Sequence[Floats | None]]:
        """Returns the reference's log-probabilities, and the teacher's."""

        async def logprobs(model: ReferenceClient | None) -> Sequence[Floats | None]:
            if not (model and sequences and to_train):
                return [None] * len(sequences)
            batch = joined(sequences)
            flat = await model.logprobs(batch, sampling.temperature)
            return np.split(flat, batch.target_offsets[1:-1])

        return await together(map(logprobs, self.frozen))

    async def _score(
        self, groups: list[Group], sampling: Sampling, to_train: bool, empty: Counter[int]
    ) -> list[Rollout]:
        unscored: list[int] = []
        samples = [(g.request, trajectory) for g in groups for trajectory in g.trajectories]
        async with task_group() as tasks:
            scores = tasks.create_task(self._scorers(to_train).score(groups, unscored))
            sequences = [request.prompt.answered(trajectory) for request, trajectory in samples]
            frozen = await self._frozen_logprobs(sequences, sampling, to_train)
        empty.update(samples[index][0].group for index in unscored)
        return [
            Rollout(request.group, request.prompt, trajectory, score, reference, teacher)
            for (request, trajectory), score, reference, teacher in zip(
                samples, scores.result(), *frozen, strict=True
            )
            if score is not None
        ]
