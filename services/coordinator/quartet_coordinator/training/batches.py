"""Where each step's rollouts or examples come from.

A step's rows are started as soon as the staleness bound allows, and the step waits for all of
them. So the bound always holds, a slow prompt is never passed over, and at most
`max_staleness + 1` steps are under way. Synchronous training is the case of 0.
"""

import abc
import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from opentelemetry.trace import Span

from quartet.errors import QuartetError
from quartet.telemetry.spans import new_trace, span, within
from quartet_coordinator.data.schedule import Schedule
from quartet_coordinator.environments.runner import EpisodeStats
from quartet_coordinator.metrics.step import (
    Metrics,
    Stopwatch,
    count_episodes,
    dialogue_metrics,
    episode_metrics,
)
from quartet_coordinator.settings.steps import RolloutConfig
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.training.collector import RolloutCollector
from quartet_coordinator.training.precompute import Precomputer
from quartet_coordinator.types import Rollout, advantage_groups

# Filtering gives up once it has dropped this many steps' worth of prompts in a row.
_MOST_FRUITLESS_STEPS = 10


class NothingToLearn(QuartetError):
    pass


@dataclass
class StepBatch:
    """This is all that was sampled or read for one step."""

    step: int = 0
    stream_indices: list[int] = field(default_factory=list)  # in the schedule's stream
    sampled: list[Rollout] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)  # the rollouts or examples to train on
    records: list[Any] = field(default_factory=list)  # what environments wrote
    tokens: int = 0  # sampled, or read
    metrics: Metrics = field(default_factory=dict)
    # Its sampling may start steps ahead, and the step's trace with it.
    span: Span = field(default_factory=lambda: new_trace("step"))

    def traced(self) -> AbstractContextManager[object]:
        return within(self.span)


def keeps(rollout: RolloutConfig, group: Sequence[Rollout]) -> bool:
    key, scores = rollout.filter_by, [member.score for member in group]
    if key:
        # A group is judged by the responses to which that scorer applies.
        title = key.partition("/")[0]
        if not (scores := [score for score in scores if score.scores.get(title, 0) is not None]):
            return True
    if key and (lacking := next((score for score in scores if key not in score.details), None)):
        raise QuartetError(f"rollout.filter_by must be one of {', '.join(lacking.details)}")
    rewards = [score.details[key] if key else score.reward for score in scores]
    if rollout.filter == "range":
        return rollout.filter_range[0] < fmean(rewards) < rollout.filter_range[1]
    return rollout.filter == "none" or len(set(rewards)) > 1


@dataclass(eq=False, repr=False)
class BatchSource(abc.ABC):
    _schedule: Schedule
    _start: RunState
    _ahead: int
    _queues: Counter[str]

    def __post_init__(self) -> None:
        self.position, self._put_back = self._start.position, deque(self._start.untrained)
        self._under_way: deque[tuple[StepBatch, asyncio.Task[None]]] = deque()

    @property
    def in_flight(self) -> list[int]:
        """These are the stream indices before `position` that no finished step has used."""
        started = (batch.stream_indices for batch, _ in self._under_way)
        return sorted(itertools.chain(self._put_back, *started))

    def steps(self, step: int) -> int:
        """Returns the run's length as known after `step`. Filtering shortens a run of epochs."""
        return self._schedule.steps(step, self.position - len(self.in_flight))

    async def next(self, step: int) -> StepBatch:
        """Call once version `step - 1` is out. `items` is empty only if the data has ended."""
        ahead = self._ahead
        if self._schedule.fixed_steps:
            ahead = min(ahead, self._schedule.fixed_steps - step)
        while len(self._under_way) <= ahead:
            batch = StepBatch()
            stream_indices = self._take(batch, self._schedule.step_size)
            with within(batch.span, end=False):
                task = asyncio.create_task(self._fill(batch, stream_indices, step - 1))
            self._under_way.append((batch, task))
        batch, task = self._under_way[0]
        with within(batch.span, end=False), span("wait"):
            await task
        self._under_way.popleft()
        batch.step = step
        self._queues["training"] -= len(batch.items)
        if not batch.items:
            batch.span.end()
        return await self.next(step) if not batch.items and self.in_flight else batch

    def put_back(self, batch: StepBatch) -> None:
        """Call this if the batch's step was not taken, so that a checkpoint lists its rows."""
        self._put_back.extend(batch.stream_indices)

    async def close(self) -> None:
        for batch, task in self._under_way:
            task.cancel()
            batch.span.end()
        await asyncio.gather(*(task for _, task in self._under_way), return_exceptions=True)

    def _take(self, batch: StepBatch, count: int) -> list[int]:
        stream_indices = [self._put_back.popleft() for _ in range(min(count, len(self._put_back)))]
        new = self._schedule.stream_indices(self.position, count - len(stream_indices))
        self.position += len(new)
        batch.stream_indices += [*stream_indices, *new]
        return [*stream_indices, *new]

    @abc.abstractmethod
    async def _fill(self, batch: StepBatch, stream_indices: list[int], version: int) -> None: ...


@dataclass(eq=False, repr=False)
class OfflineSource(BatchSource):
    _precomputer: Precomputer

    async def _fill(self, batch: StepBatch, stream_indices: list[int], version: int) -> None:
        examples = list(map(self._schedule.item, stream_indices))
        batch.items = await self._precomputer.precompute(examples)
        self._queues.update(training=len(batch.items))
        batch.tokens = sum(len(s.ids) for example in batch.items for s in example.sequences)
        if dropped := len(stream_indices) - len(batch.items):
            batch.metrics = {"dropped_episodes": dropped}
            if 2 * dropped > len(stream_indices):
                raise QuartetError(
                    f"{dropped} of {len(stream_indices)} rows could not be scored; "
                    "logs/coordinator.log has the causes"
                )


class OnlineSource(BatchSource):
    def __init__(
        self,
        schedule: Schedule,
        start: RunState,
        rollout: RolloutConfig,
        collector: RolloutCollector,
    ) -> None:
        self._rollout, self._collector = rollout, collector
        super().__init__(schedule, start, self._rollout.max_staleness, collector.queues)

    async def _fill(self, batch: StepBatch, stream_indices: list[int], version: int) -> None:
        rollout, clock, stats = self._rollout, Stopwatch(), EpisodeStats()
        groups = fruitless = 0
        while stream_indices:
            requests = list(map(self._schedule.request, stream_indices))
            rollouts = await self._collector.collect(
                requests, rollout.temperature, version, to_train=True, stopwatch=clock, stats=stats
            )
            batch.sampled += rollouts
            kept = [group for group in advantage_groups(rollouts) if keeps(rollout, group)]
            batch.items += itertools.chain(*kept)
            self._queues.update(training=sum(map(len, kept)))
            groups += len({group[0].group for group in kept})
            fruitless = 0 if kept else fruitless + len(stream_indices)
            if fruitless >= max(64, _MOST_FRUITLESS_STEPS * rollout.prompts_per_step):
                if not batch.sampled:
                    raise NothingToLearn(
                        f"no reward applies to {fruitless} prompts in a row: all scores are None"
                    )
                raise NothingToLearn(
                    f"rollout.filter dropped {fruitless} groups in a row, at a mean reward of "
                    f"{fmean(r.score.reward for r in batch.sampled):.3g}: the prompts are all too "
                    "easy or too hard"
                )
            missing = rollout.prompts_per_step - groups
            is_enough = rollout.filter == "none" and groups
            stream_indices = [] if is_enough else self._take(batch, missing)
        if batch.sampled:
            batch.tokens = sum(len(r.trajectory.token_ids) for r in batch.sampled)
            expected = len(batch.stream_indices) * rollout.samples_per_prompt
            dropped = expected - count_episodes(batch.sampled) - stats.counts["empty"]
            unscored = stats.counts["unscored"]
            batch.metrics = {
                **episode_metrics(batch.sampled),
                "filtered_groups": len({r.group for r in batch.sampled}) - groups,
                "dropped_episodes": dropped - unscored,
                **({"unscored_episodes": unscored} if unscored else {}),
                **clock.take(),
            }
            if batch.sampled[0].dialogue:
                batch.metrics |= dialogue_metrics(batch.sampled, stats.counts)
                batch.records = [r for _, records in sorted(stats.records.items()) for r in records]
