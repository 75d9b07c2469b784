"""A step's updates: its passes and mini-batches, for the policy or the critic."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from quartet.batch import Batch, Floats
from quartet.client.trainer import TrainerClient
from quartet.errors import QuartetError
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.objective import averaging
from quartet_coordinator.metrics.step import Metrics, oldest_version
from quartet_coordinator.settings.rewards import ShapingConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.settings.steps import RolloutConfig, TrainConfig
from quartet_coordinator.training.rollout_batch import RolloutBatch

# For these metrics a step reports the extreme among its updates, and for all others the mean.
_EXTREMES: Mapping[str, Callable[[Iterable[float]], float]] = {
    "ratio/min": min,
    "ratio/max": max,
    "loss_scale": min,
}
_PER_TOKEN = {"entropy", "kl", "ratio/mean", "clip_fraction"}


@dataclass(frozen=True)
class LearnerSettings:
    train: TrainConfig
    rollout: RolloutConfig
    shaping: ShapingConfig
    turn_discount: float
    seed: int

    @classmethod
    def of(cls, config: Config) -> Self:
        discount = config.environment.turn_discount
        return cls(config.train, config.rollout, config.shaping, discount, config.run.seed)


class LogprobGapError(QuartetError):
    """The sampler is not the trainer's model. The policy has not been updated in this step."""

    def __init__(self, gap: float, step: int, staleness: int) -> None:
        cure = "a lower learning rate" if staleness else "model.precision=float32"
        super().__init__(
            f"in step {step} the sampler's log-probabilities are {gap:.2g} nats from the "
            "trainer's, more than train.max_logprob_gap allows; try another rollout.engine, or "
            f"{cure}"
        )


async def make_update(
    trainer: TrainerClient, batch: Iterable[Batch], loss: pb.StepSpec, learning_rate: float
) -> pb.StepResponse:
    """Makes one update on one batch, unless the trainer withholds it."""
    backward = await trainer.forward_backward(batch, loss, last=True)
    if backward.withheld:
        return pb.StepResponse(withheld=True, metrics=backward.metrics)
    step = await trainer.optim_step(learning_rate)
    metrics = {**backward.metrics, **step.metrics}
    return pb.StepResponse(applied=step.applied, metrics=metrics, outputs=backward.outputs)


@dataclass(frozen=True)
class Updates:
    settings: LearnerSettings
    step: int
    lr_multiplier: float

    def _mini_batches(self, batch: RolloutBatch) -> Iterator[RolloutBatch]:
        """Yields each mini-batch with the weights that average its loss."""
        train, count = self.settings.train, len(batch.rollouts)
        random = np.random.default_rng([self.settings.seed, self.step])
        for _ in range(train.passes):
            order = random.permutation(count)
            for indices in np.array_split(order, min(train.mini_batches, count)):
                mini = batch.select(np.sort(indices))
                weights = averaging(mini.lengths, train, self.settings.rollout.max_new_tokens)
                yield mini.adding(weights=list(weights[:, None]))

    async def of_policy(
        self, trainer: TrainerClient, batch: RolloutBatch, loss: pb.PolicyLoss
    ) -> Metrics:
        train = self.settings.train
        trajectories = [rollout.trajectory for rollout in batch.rollouts]
        if self.settings.rollout.kept_tokens:
            batch = batch.adding(
                kept_counts=[t.kept_counts for t in trajectories],
                kept_ids=[t.kept_ids for t in trajectories],
            )
        batch = batch.adding(sampler_logprobs=[t.logprobs for t in trajectories])
        staleness = self.step - 1 - oldest_version(batch.rollouts, self.step - 1)
        gap_limit, spec = train.max_logprob_gap * (1 + staleness), pb.StepSpec(policy=loss)
        if train.passes * train.mini_batches > 1:
            old_logprobs = await trainer.forward(batch, loss.temperature)
            # Later updates would also measure how far the policy has moved within the step.
            known = _gap_metrics(old_logprobs, np.concatenate(batch.columns["sampler_logprobs"]))
            if known["logprob_gap/mean"] > gap_limit:
                raise LogprobGapError(known["logprob_gap/mean"], self.step, staleness)
            batch = batch.adding(old_logprobs=batch.split(old_logprobs))
        else:
            # The only update is made by the old policy itself, so the trainer checks the gap.
            spec.max_logprob_gap = gap_limit
            known = {"ratio/mean": 1.0, "ratio/min": 1.0, "ratio/max": 1.0}
            known |= {} if train.loss else {"clip_fraction": 0.0}
        responses, tokens, rate = [], [], self.lr_multiplier * train.learning_rate
        for mini in self._mini_batches(batch):
            if not (loss.kl_coef or loss.entropy_coef or train.loss or train.router_coef):
                # Then a rollout with no advantage adds nothing to the loss or its gradient. One
                # always stays, since momentum moves the weights even at a zero gradient.
                useful = [i for i, part in enumerate(mini.columns["advantages"]) if part.any()]
                mini = mini.select(useful or [0])
            response = await make_update(trainer, mini, spec, rate)
            if response.withheld:
                raise LogprobGapError(response.metrics["logprob_gap/mean"], self.step, staleness)
            responses.append(response)
            tokens.append(int(mini.lengths.sum()))
        return summarise(responses, tokens) | known

    async def of_critic(self, trainer: TrainerClient, batch: RolloutBatch) -> Metrics:
        train = self.settings.train
        rate = train.critic_learning_rate
        rate = self.lr_multiplier * (train.learning_rate if rate == "auto" else rate)
        spec = pb.StepSpec(value=pb.ValueLoss(clip=train.value_clip))
        responses, tokens = [], []
        for mini in self._mini_batches(batch):
            responses.append(await make_update(trainer, mini, spec, rate))
            tokens.append(int(mini.lengths.sum()))
        return {f"critic/{name}": value for name, value in summarise(responses, tokens).items()}


def _gap_metrics(trainer_logprobs: Floats, sampler_logprobs: Floats) -> Metrics:
    gaps = np.abs(trainer_logprobs - sampler_logprobs)
    return {
        "logprob_gap/mean": float(gaps.mean(dtype=np.float64)),
        "logprob_gap/p99": float(np.quantile(gaps, 0.99)),
        "logprob_gap/max": float(gaps.max()),
    }


def summarise(responses: Sequence[pb.StepResponse], tokens: Sequence[int]) -> Metrics:
    """Returns a step's metrics, from those of all its updates and the tokens that each trained on.

    Skipped updates are counted, and left out of the other metrics unless all were skipped.
    """
    updates = list(zip(responses, tokens, strict=True))
    applied = [(response, count) for response, count in updates if response.applied]
    counted = applied or updates[:1]
    metrics: Metrics = {}
    for name in sorted(responses[0].metrics):
        values = [response.metrics[name] for response, _ in counted]
        if name in _PER_TOKEN and len(values) > 1:
            metrics[name] = fmean(values, [count for _, count in counted])
        else:
            metrics[name] = _EXTREMES.get(name, fmean)(values)
    return metrics | {"skipped_updates": len(updates) - len(applied)}


class SkipCounter:
    """It stops a run whose updates are skipped step after step."""

    _MOST = 3

    def __init__(self) -> None:
        self._in_a_row = 0

    def check(self, metrics: Metrics) -> None:
        skipped = metrics.get("skipped_updates") or metrics.get("critic/skipped_updates")
        self._in_a_row = self._in_a_row + 1 if skipped else 0
        if self._in_a_row == self._MOST:
            raise QuartetError(
                f"the gradient was not finite in {self._MOST} steps in a row; lower "
                "train.learning_rate, or look for huge rewards"
            )
