"""A step's passes and mini-batches, for the policy or the critic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quartet.errors import QuartetError
from quartet.functions import FunctionFile
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.method import averaging
from quartet_coordinator.batching import EpisodeBatch
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.config.schema import Config
from quartet_coordinator.controls import kl_estimator
from quartet_coordinator.metrics import Metrics

_ESTIMATORS = {
    "k1": pb.KL_ESTIMATOR_K1,
    "k2": pb.KL_ESTIMATOR_K2,
    "k3": pb.KL_ESTIMATOR_UNSPECIFIED,
}
_CORRECTIONS = {
    "none": pb.CORRECTION_UNSPECIFIED,
    "truncate": pb.CORRECTION_TRUNCATE,
    "mask-tokens": pb.CORRECTION_MASK_TOKENS,
    "mask-sequences": pb.CORRECTION_MASK_SEQUENCES,
}


def policy_loss(config: Config) -> pb.PolicyLoss:
    """All but the KL coefficient, which may change."""
    train = config.train
    usual_low = 0 if train.correction == "truncate" else 0.5
    return pb.PolicyLoss(
        temperature=config.rollout.temperature,
        clip_low=train.clip,
        clip_high=train.clip if train.clip_high == "auto" else train.clip_high,
        dual_clip=train.dual_clip or 0,
        sequence_ratio=train.ratio == "sequence",
        kl_estimator=_ESTIMATORS[kl_estimator(train)],
        entropy_coef=train.entropy_coef,
        correction=_CORRECTIONS[train.correction],
        correction_low=usual_low if train.correction_low == "auto" else train.correction_low,
        correction_high=train.correction_high,
        function=FunctionFile.read(train.loss).message if train.loss else None,
    )


@dataclass(frozen=True)
class Updates:
    config: Config
    step: int
    rate_share: float

    def _mini_batches(self, batch: EpisodeBatch) -> Iterator[EpisodeBatch]:
        """Each with the weights that average its loss."""
        train, count = self.config.train, len(batch.episodes)
        random = np.random.default_rng([self.config.run.seed, self.step])
        for _ in range(train.passes):
            for indices in np.array_split(
                random.permutation(count), min(train.mini_batches, count)
            ):
                mini = batch.select(np.sort(indices))
                lengths = np.array([len(episode.trajectory.token_ids) for episode in mini.episodes])
                yield mini.adding(weights=list(averaging(lengths, self.config)[:, None]))

    async def of_policy(
        self, trainer: TrainerClient, batch: EpisodeBatch, loss: pb.PolicyLoss
    ) -> Metrics:
        train = self.config.train
        trajectories = [episode.trajectory for episode in batch.episodes]
        if self.config.rollout.kept_tokens:
            batch = batch.adding(
                kept_counts=[t.kept_counts for t in trajectories],
                kept_ids=[t.kept_ids for t in trajectories],
            )
        if train.passes * train.mini_batches > 1:
            batch = batch.adding(
                old_logprobs=batch.split(await trainer.forward(batch, loss.temperature))
            )
        responses = []
        for mini in self._mini_batches(
            batch.adding(sampler_logprobs=[t.logprobs for t in trajectories])
        ):
            if not (loss.kl_coef or loss.entropy_coef or train.loss or train.router_coef):
                # Then an episode with no advantage adds nothing to the loss or its gradient. One
                # always stays, since momentum moves the weights even at a zero gradient.
                useful = [i for i, own in enumerate(mini.columns["advantages"]) if own.any()]
                mini = mini.select(useful or [0])
            responses.append(
                await trainer.step(
                    mini, pb.StepSpec(policy=loss), self.rate_share * train.learning_rate
                )
            )
        return summarise(responses)

    async def of_critic(self, trainer: TrainerClient, batch: EpisodeBatch) -> Metrics:
        train = self.config.train
        own, loss = train.critic_learning_rate, pb.ValueLoss(clip=train.value_clip)
        rate = self.rate_share * (train.learning_rate if own == "auto" else own)
        responses = [
            await trainer.step(mini, pb.StepSpec(value=loss), rate)
            for mini in self._mini_batches(batch)
        ]
        return {f"critic/{name}": value for name, value in summarise(responses).items()}


def summarise(responses: Sequence[pb.StepResponse]) -> Metrics:
    """The first update's figures, since only it sees the weights from before the step."""
    skipped = sum(not response.applied for response in responses)
    return {**dict(sorted(responses[0].metrics.items())), "skipped_updates": skipped}


class SkipCounter:
    """Stops a run whose updates are skipped step after step."""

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
