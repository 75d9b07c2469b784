"""Supervised learning, from a data set's examples or from the best that the policy samples."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quartet.batch import offsets_of
from quartet.client.trainer import TrainerClient
from quartet.client.types import joined
from quartet.errors import QuartetError
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, LossInputs
from quartet_coordinator.algorithms.schedules import lr_multiplier
from quartet_coordinator.algorithms.shaping import shape_rewards
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.metrics.results import PromptResult, finite
from quartet_coordinator.metrics.statistics import mean_interval, wilson_interval
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.training.minibatches import LearnerSettings, make_update, summarise
from quartet_coordinator.training.precompute import Precomputer
from quartet_coordinator.types import Example, Score, advantage_groups

_LEAST_MEASURED_AT_ONCE = 64

ArrayMetrics = Mapping[str, np.ndarray]


def _means(updates: Sequence[ArrayMetrics]) -> Metrics:
    """Returns each metric's mean over the examples, or the targets, of all the updates."""
    pooled = {name: np.concatenate([update[name] for update in updates]) for name in updates[0]}
    return {name: float(np.mean(v, dtype=np.float64)) for name, v in pooled.items() if len(v)}


def _count_targets(examples: Sequence[Example]) -> int:
    return sum(int(sequence.mask.sum()) for example in examples for sequence in example.sequences)


def _only(example: Example, part: slice) -> Example:
    """Returns the example with only some of its responses."""
    return replace(example.of_responses(example.responses[part]), reference=example.reference[part])


class SupervisedLearner:
    def __init__(
        self,
        algorithm: Algorithm,
        settings: LearnerSettings,
        state: LearnerState,
        trainer: TrainerClient,
        precomputer: Precomputer,
        dataset: Dataset,
    ) -> None:
        assert algorithm.objective is not None
        self._objective, self._select = algorithm.objective, algorithm.select
        self._settings, self.state, self.precomputer = settings, state, precomputer
        self._trainer, self._dataset = trainer, dataset

    async def targets(self, items: Sequence[Any], step: int) -> Sequence[Sequence[Example]]:
        """Returns the examples of each update. From rollouts, it picks them by their rewards."""
        if not self._select:
            return [items]
        rewards, moments = shape_rewards(items, self._settings.shaping, self.state.rewards)
        self.state = self.state.model_copy(update={"rewards": moments})
        groups = advantage_groups(
            replace(rollout, score=Score(reward + sum(rollout.turn_rewards), {}))
            for rollout, reward in zip(items, rewards, strict=True)
        )
        examples = await self.precomputer.precompute(list(filter(None, map(self._select, groups))))
        train, random = self._settings.train, np.random.default_rng([self._settings.seed, step])
        orders = [random.permutation(len(examples)) for _ in range(train.passes)]
        return [
            [examples[index] for index in order[start : start + train.batch_size]]
            for order in orders
            for start in range(0, len(order), train.batch_size)
        ]

    async def update(self, targets: Sequence[Sequence[Example]], step: int, steps: int) -> Metrics:
        train = self._settings.train
        rate = train.learning_rate * lr_multiplier(train, step, steps)
        metrics: Metrics = {"learning_rate": rate}
        responses, measured = [], []
        for examples in targets:
            batch, inputs = await self._loss_inputs(examples)
            responses.append(await make_update(self._trainer, [inputs.batch], inputs.loss, rate))
            measured.append(self._metrics(batch, inputs, responses[-1].outputs))
        if responses:
            metrics |= summarise(responses, list(map(_count_targets, targets))) | _means(measured)
        return metrics

    async def _loss_inputs(self, examples: Sequence[Example]) -> tuple[ExampleBatch, LossInputs]:
        train, max_new_tokens = self._settings.train, self._settings.rollout.max_new_tokens
        batch = ExampleBatch(train, max_new_tokens, examples, self._dataset.heads)
        if self._objective.mismatches:
            matched, mismatched = (
                replace(batch, examples=[_only(example, part) for example in examples])
                for part in (slice(1), slice(1, 2))
            )
            sums = mismatched.sums(await self._trainer.forward([mismatched.to_batch()], 1))
            batch = replace(matched, kl=float((sums - mismatched.reference).mean()))
        inputs = self._objective.build_loss(batch)
        inputs.loss.return_outputs = True
        return batch, inputs

    def _metrics(self, batch: ExampleBatch, inputs: LossInputs, outputs: bytes) -> ArrayMetrics:
        values = np.frombuffer(outputs, "<f4").reshape(inputs.batch.targets, -1)
        return self._objective.metrics(batch, values)

    def _batches(self, examples: Sequence[Example]) -> list[slice]:
        size = max(self._settings.train.batch_size, _LEAST_MEASURED_AT_ONCE)
        return [slice(start, start + size) for start in range(0, len(examples), size)]

    def _by_row(self, examples: Sequence[Example], metrics: ArrayMetrics) -> Iterator[PromptResult]:
        """Yields each row's metrics. One with a value for each target is averaged over the row."""
        counts = np.array([_count_targets([example]) for example in examples])
        by_row = {name: values for name, values in metrics.items() if len(values) == len(examples)}
        weighted = [name for name, values in metrics.items() if len(values) == counts.sum()]
        starts = offsets_of(counts)[:-1]
        for name in weighted:
            by_row[name] = np.add.reduceat(metrics[name], starts, dtype=float) / counts
        content = self._dataset.store.column("content")
        for row, example in enumerate(examples):
            scores = finite({name: float(values[row]) for name, values in by_row.items()})
            weights = dict.fromkeys(weighted, float(counts[row]))
            yield PromptResult(id=f"{content[example.row_index]:x}", scores=scores, weights=weights)

    async def measure(self, examples: Sequence[Example]) -> tuple[Metrics, list[PromptResult]]:
        """Measures the rows that can be scored. The loss gets an interval over batches."""
        rows: list[PromptResult] = []
        losses: list[tuple[float, int]] = []
        sums: dict[str, np.ndarray] = {}
        for part in self._batches(examples):
            if ready := await self.precomputer.precompute(examples[part]):
                batch, inputs = await self._loss_inputs(ready)
                inputs.loss.measure_only = True
                response = await self._trainer.forward_backward([inputs.batch], inputs.loss)
                measured = self._metrics(batch, inputs, response.outputs)
                losses.append((response.metrics["loss"], inputs.units))
                rows += self._by_row(ready, measured)
                for name, v in measured.items():
                    sums[name] = sums.get(name, 0) + np.array([v.sum(dtype=np.float64), len(v)])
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
                low, high = wilson_interval(metrics[name], count)
                metrics |= {f"{name}/low": low, f"{name}/high": high}
        return metrics, rows

    async def reward_offsets(self) -> list[float]:
        """Returns each head's mean score on the reference answers."""
        answers, totals = self._dataset.reference_answers, np.zeros(len(self._dataset.heads))
        for part in self._batches(answers):
            batch = joined([answer.sequences[0] for answer in answers[part]])
            outputs = await self._trainer.forward([batch], 1)
            totals += outputs.reshape(-1, len(totals)).sum(axis=0, dtype=np.float64)
        return (totals / len(answers)).tolist() if answers else []
