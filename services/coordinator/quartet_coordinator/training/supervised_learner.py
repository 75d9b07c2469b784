"""Learning from examples: a data set's, or those that are picked from what the policy samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quartet.batch import offsets_of
from quartet.client.types import joined
from quartet.errors import QuartetError
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.objective import ExampleBatch
from quartet_coordinator.algorithms.schedules import lr_multiplier
from quartet_coordinator.algorithms.shaping import shape_rewards
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.metrics.results import PromptResult, finite
from quartet_coordinator.metrics.statistics import mean_interval, wilson_interval
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.training.minibatches import summarise
from quartet_coordinator.training.precompute import Precomputer
from quartet_coordinator.types import Example, Rollout, Score, advantage_groups

_LEAST_MEASURED_AT_ONCE = 64

Figures = Mapping[str, np.ndarray]


def _means(updates: Sequence[Figures]) -> Metrics:
    """Each figure's mean over the examples, or the targets, of all the updates."""
    pooled = {name: np.concatenate([own[name] for own in updates]) for name in updates[0]}
    return {name: float(np.mean(own, dtype=np.float64)) for name, own in pooled.items() if len(own)}


def _count_targets(examples: Sequence[Example]) -> int:
    return sum(int(own.mask.sum()) for example in examples for own in example.sequences)


class SupervisedLearner:
    def __init__(self, plan: Preflight, team: Services, state: LearnerState) -> None:
        algorithm = ALGORITHMS[plan.config.algorithm]
        assert algorithm.objective is not None
        self.state = state
        self.preparer = Precomputer(plan, team, algorithm.objective)
        self._config, self._dataset = plan.config, plan.dataset
        self._method, self._select = algorithm.objective, algorithm.select
        self._trainer = team.trainers["trainer"]

    async def update(self, kept: Sequence[Any], step: int, steps: int) -> Metrics:
        train = self._config.train
        rate = train.learning_rate * lr_multiplier(train, step, steps)
        batches = await self._picked(kept, step) if self._select else [kept]
        outcomes = [await self._step(batch, rate) for batch in batches]
        metrics: Metrics = {"learning_rate": rate}
        if outcomes:
            responses = [response for response, _, _ in outcomes]
            metrics |= summarise(responses, list(map(_count_targets, batches)))
            metrics |= _means([figures for _, figures, _ in outcomes])
        return metrics

    async def _picked(self, episodes: Sequence[Rollout], step: int) -> list[list[Example]]:
        """The examples of each of a round's updates."""
        assert self._select is not None
        rewards, moments = shape_rewards(episodes, self._config.shaping, self.state.rewards)
        self.state = self.state.model_copy(update={"rewards": moments})
        totals = (
            Score(r + sum(e.turn_rewards), {}) for e, r in zip(episodes, rewards, strict=True)
        )
        groups = advantage_groups(
            replace(e, score=own) for e, own in zip(episodes, totals, strict=True)
        )
        examples = await self.preparer.prepare(list(filter(None, map(self._select, groups))))
        train, random = self._config.train, np.random.default_rng([self._config.run.seed, step])
        orders = [random.permutation(len(examples)) for _ in range(train.passes)]
        return [
            [examples[index] for index in order[start : start + train.batch_size]]
            for order in orders
            for start in range(0, len(order), train.batch_size)
        ]

    async def _lesson(self, examples: Sequence[Example]) -> ExampleBatch:
        if not self._method.mismatches:
            return ExampleBatch(self._config, examples, self._dataset.heads)
        own, others = (
            [
                replace(e.of_responses(e.responses[half]), reference=e.reference[half])
                for e in examples
            ]
            for half in (slice(1), slice(1, 2))
        )
        mismatched = ExampleBatch(self._config, others)
        sums = mismatched.sums(await self._trainer.forward([mismatched.to_batch()], 1))
        return ExampleBatch(self._config, own, kl=float((sums - mismatched.reference).mean()))

    async def _step(
        self, examples: Sequence[Example], rate: float | None
    ) -> tuple[pb.StepResponse, Figures, int]:
        batch = await self._lesson(examples)
        exercise = self._method.build_loss(batch)
        exercise.loss.return_outputs = True
        response = await self._trainer.step([exercise.batch], exercise.loss, rate)
        outputs = np.frombuffer(response.outputs, "<f4").reshape(exercise.batch.targets, -1)
        return response, self._method.figures(batch, outputs), exercise.units

    def _batches(self, examples: Sequence[Example]) -> list[slice]:
        size = max(self._config.train.batch_size, _LEAST_MEASURED_AT_ONCE)
        return [slice(start, start + size) for start in range(0, len(examples), size)]

    def _by_row(self, examples: Sequence[Example], figures: Figures) -> Iterator[PromptResult]:
        """Those figures that have a value for each example, or for each target."""
        counts = np.array([sum(own.mask.sum() for own in e.sequences) for e in examples])
        by_row = {name: own for name, own in figures.items() if len(own) == len(examples)}
        weighted = [name for name, own in figures.items() if len(own) == counts.sum()]
        for name in weighted:
            by_row[name] = (
                np.add.reduceat(figures[name], offsets_of(counts)[:-1], dtype=float) / counts
            )
        content = self._dataset.store.column("content")
        for row, example in enumerate(examples):
            scores = finite({name: float(own[row]) for name, own in by_row.items()})
            weights = dict.fromkeys(weighted, float(counts[row]))
            yield PromptResult(id=f"{content[example.slot]:x}", scores=scores, weights=weights)

    async def measure(self, examples: Sequence[Example]) -> tuple[Metrics, list[PromptResult]]:
        """Covers only the rows that could be scored. The loss has an interval over batches."""
        rows: list[PromptResult] = []
        losses: list[tuple[float, int]] = []
        sums: dict[str, np.ndarray] = {}
        for part in self._batches(examples):
            if ready := await self.preparer.prepare(examples[part]):
                response, figures, count = await self._step(ready, None)
                losses.append((response.metrics["loss"], count))
                rows += self._by_row(ready, figures)
                for name, own in figures.items():
                    sums[name] = sums.get(name, 0) + np.array([own.sum(dtype=np.float64), len(own)])
        if not losses:
            raise QuartetError("none of the held-out rows could be scored")
        loss = mean_interval(*zip(*losses, strict=True), share=False)
        metrics = {"loss": loss.value}
        if len(losses) > 1:
            metrics |= {"loss/low": loss.low, "loss/high": loss.high}
        for name, (total, count) in sums.items():
            if count:
                metrics[name] = float(total / count)
            if count and name.startswith("accuracy"):
                metrics[f"{name}/low"], metrics[f"{name}/high"] = wilson_interval(
                    metrics[name], count
                )
        return metrics, rows

    async def reward_offsets(self) -> list[float]:
        """Each head's mean score on the reference answers."""
        answers, totals = self._dataset.reference_answers, np.zeros(len(self._dataset.heads))
        for part in self._batches(answers):
            outputs = await self._trainer.forward(
                [joined([a.sequences[0] for a in answers[part]])], 1
            )
            totals += outputs.reshape(-1, len(totals)).sum(axis=0, dtype=np.float64)
        return (totals / len(answers)).tolist() if answers else []
