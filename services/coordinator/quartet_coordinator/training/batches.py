"""Where each step's episodes or examples come from.

A step's rows are started as soon as the staleness bound allows, and the step waits for all of
them. So the bound always holds, a slow prompt is never passed over, and at most
`max_staleness + 1` steps are under way. Synchronous training is the case of 0.
"""

import abc
import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from opentelemetry.trace import Span

from quartet.errors import QuartetError
from quartet.telemetry.spans import new_trace, span, within
from quartet_coordinator.environments.runner import EpisodeStats
from quartet_coordinator.metrics.step import (
    Metrics,
    Stopwatch,
    count_episodes,
    dialogue_metrics,
    episode_metrics,
)
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.settings.steps import RolloutConfig
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.training.collector import RolloutCollector
from quartet_coordinator.training.precompute import Precomputer
from quartet_coordinator.types import Rollout, advantage_groups

# Filtering gives up after so many times a step's prompts in a row, with none kept.
_MOST_FRUITLESS_STEPS = 10


class NothingToLearn(QuartetError):
    pass


@dataclass
class StepBatch:
    """All that was played or read for one step."""

    places: list[int] = field(default_factory=list)  # in the schedule's stream
    sampled: list[Rollout] = field(default_factory=list)
    kept: list[Any] = field(default_factory=list)  # episodes or examples
    records: list[Any] = field(default_factory=list)  # that environments wrote
    tokens: int = 0  # sampled, or read
    metrics: Metrics = field(default_factory=dict)
    # Its sampling may start steps ahead, and the step's trace with it.
    span: Span = field(default_factory=lambda: new_trace("step"))


def keeps(rollout: RolloutConfig, group: Sequence[Rollout]) -> bool:
    key, scores = rollout.filter_by, [episode.score for episode in group]
    if key and (lacking := next((own for own in scores if key not in own.details), None)):
        raise QuartetError(f"rollout.filter_by must be one of {', '.join(lacking.details)}")
    rewards = [score.details[key] if key else score.reward for score in scores]
    if rollout.filter == "range":
        return rollout.filter_range[0] < fmean(rewards) < rollout.filter_range[1]
    return rollout.filter == "none" or len(set(rewards)) > 1


class BatchSource(abc.ABC):
    def __init__(self, plan: Preflight, start: RunState, ahead: int, queues: Counter[str]) -> None:
        self._schedule, self._ahead, self._queues = plan.schedule, ahead, queues
        self._last_step = plan.config.train.steps
        self.position = start.position
        self._put_back = deque(start.untrained)
        self._under_way: deque[tuple[StepBatch, asyncio.Task[None]]] = deque()

    @property
    def untrained(self) -> list[int]:
        """The places before `position` that no finished step has used."""
        return sorted(itertools.chain(self._put_back, *(r.places for r, _ in self._under_way)))

    async def next(self, step: int) -> StepBatch:
        """Call once version `step - 1` is out. `kept` is empty only if the data has ended."""
        ahead = self._ahead
        if self._last_step:
            ahead = min(ahead, self._last_step - step)
        while len(self._under_way) <= ahead:
            round_ = StepBatch()
            places = self._take(round_, self._schedule.step_size)
            with within(round_.span, end=False):
                task = asyncio.create_task(self._fill(round_, places, step - 1))
            self._under_way.append((round_, task))
        round_, task = self._under_way[0]
        with within(round_.span, end=False), span("wait"):
            await task
        self._under_way.popleft()
        self._queues["training"] -= len(round_.kept)
        if not round_.kept:
            round_.span.end()
        return await self.next(step) if not round_.kept and self.untrained else round_

    def put_back(self, round_: StepBatch) -> None:
        """Its step was not taken, so a checkpoint must list its rows as untrained."""
        self._put_back.extend(round_.places)

    async def close(self) -> None:
        for round_, task in self._under_way:
            task.cancel()
            round_.span.end()
        await asyncio.gather(*(task for _, task in self._under_way), return_exceptions=True)

    def _take(self, round_: StepBatch, count: int) -> list[int]:
        places = [self._put_back.popleft() for _ in range(min(count, len(self._put_back)))]
        new = self._schedule.places(self.position, count - len(places))
        self.position += len(new)
        round_.places += [*places, *new]
        return [*places, *new]

    @abc.abstractmethod
    async def _fill(self, round_: StepBatch, places: list[int], version: int) -> None: ...


class OfflineSource(BatchSource):
    def __init__(
        self,
        plan: Preflight,
        start: RunState,
        ahead: int,
        queues: Counter[str],
        preparer: Precomputer,
    ) -> None:
        super().__init__(plan, start, ahead, queues)
        self._preparer = preparer

    async def _fill(self, round_: StepBatch, places: list[int], version: int) -> None:
        round_.kept = await self._preparer.prepare(list(map(self._schedule.item, places)))
        self._queues.update(training=len(round_.kept))
        round_.tokens = sum(len(own.ids) for example in round_.kept for own in example.sequences)
        if dropped := len(places) - len(round_.kept):
            round_.metrics = {"dropped_episodes": dropped}
            if 2 * dropped > len(places):
                raise QuartetError(
                    f"{dropped} of {len(places)} rows could not be scored; "
                    "logs/coordinator.log has the causes"
                )


class OnlineSource(BatchSource):
    def __init__(self, plan: Preflight, start: RunState, player: RolloutCollector) -> None:
        self._rollout, self._player = plan.config.rollout, player
        super().__init__(plan, start, self._rollout.max_staleness, player.queues)

    async def _fill(self, round_: StepBatch, places: list[int], version: int) -> None:
        rollout, clock, tally = self._rollout, Stopwatch(), EpisodeStats()
        groups = fruitless = 0
        while places:
            attempts = list(map(self._schedule.request, places))
            episodes = await self._player.play(
                attempts, rollout.temperature, version, to_train=True, stopwatch=clock, tally=tally
            )
            round_.sampled += episodes
            kept = [
                advantage_group
                for advantage_group in advantage_groups(episodes)
                if keeps(rollout, advantage_group)
            ]
            round_.kept += itertools.chain(*kept)
            self._queues.update(training=sum(map(len, kept)))
            groups += len({advantage_group[0].group for advantage_group in kept})
            fruitless = 0 if kept else fruitless + len(places)
            if fruitless >= max(64, _MOST_FRUITLESS_STEPS * rollout.prompts_per_step):
                raise NothingToLearn(
                    f"rollout.filter dropped {fruitless} groups in a row, at a mean reward of "
                    f"{fmean(e.score.reward for e in round_.sampled):.3g}: the prompts are all too "
                    "easy or too hard"
                )
            missing = rollout.prompts_per_step - groups
            places = [] if rollout.filter == "none" else self._take(round_, missing)
        if round_.sampled:
            round_.tokens = sum(len(episode.trajectory.token_ids) for episode in round_.sampled)
            played = len(round_.places) * rollout.samples_per_prompt
            round_.metrics = {
                **episode_metrics(round_.sampled),
                "filtered_groups": len({episode.group for episode in round_.sampled}) - groups,
                "dropped_episodes": played - count_episodes(round_.sampled) - tally.counts["empty"],
                **clock.take(),
            }
            if round_.sampled[0].dialogue:
                round_.metrics |= dialogue_metrics(round_.sampled, tally.counts)
                round_.records = [r for _, own in sorted(tally.records.items()) for r in own]
