"""From scored episodes to updates of the policy and its critic."""

from collections.abc import Sequence

import numpy as np

from quartet.batch import Floats
from quartet.errors import QuartetError
from quartet.v1.trainer_pb2 import PolicyLoss, StepResponse, ValueLoss
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.base import Experience
from quartet_coordinator.batching import EpisodeBatch
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.schema import Config
from quartet_coordinator.metrics import Metrics
from quartet_coordinator.types import Episode

_MOST_SKIPS_IN_A_ROW = 3


def _sampler_logprobs(episodes: Sequence[Episode]) -> list[Floats]:
    return [episode.trajectory.logprobs for episode in episodes]


def _reference_logprobs(episodes: Sequence[Episode]) -> list[Floats]:
    return [e.reference_logprobs for e in episodes if e.reference_logprobs is not None]


class Learner:
    def __init__(self, config: Config, policy: TrainerClient, critic: TrainerClient | None) -> None:
        self._algorithm = ALGORITHMS[config.algorithm]
        self._train = train = config.train
        self._policy = policy
        self._critic = critic
        self._loss = PolicyLoss(
            temperature=config.rollout.temperature,
            clip=train.clip,
            kl_coef=train.kl_coef if train.kl_in == "loss" else 0,
        )
        self._skips = 0

    async def update(self, episodes: Sequence[Episode]) -> Metrics:
        batch = EpisodeBatch(episodes)
        values = await self._critic.forward(batch, 1) if self._critic else None
        experience = self._experience(episodes, values)
        estimate = self._algorithm.estimate(experience, self._train)
        batch = batch.adding(weights=list(self._weights(experience)[:, None]))
        policy_batch = self._policy_batch(batch, batch.split(estimate.advantages))
        if self._critic is None or values is None or estimate.returns is None:
            metrics = await self._update_policy(policy_batch)
        else:
            batch = batch.adding(
                returns=batch.split(estimate.returns), old_values=batch.split(values)
            )
            if any(device in self._policy.loaded.devices for device in self._critic.loaded.devices):
                # On shared devices they would only take turns, with both their peaks of memory.
                metrics = await self._update_policy(policy_batch) | await self._update_critic(batch)
            else:
                parts = await together(
                    [self._update_policy(policy_batch), self._update_critic(batch)]
                )
                metrics = parts[0] | parts[1]
        self._count_skips(metrics)
        if (gap := metrics.get("logprob_gap/mean", 0)) > self._train.max_logprob_gap:
            raise QuartetError(
                f"the sampler's log-probabilities are {gap:.2g} nats from the trainer's, more than "
                "train.max_logprob_gap; try another rollout.engine, or model.precision=float32"
            )
        return metrics

    def _experience(self, episodes: Sequence[Episode], values: Floats | None) -> Experience:
        penalties = None
        if self._train.kl_coef and self._train.kl_in == "reward":
            log_ratios = map(
                np.subtract, _sampler_logprobs(episodes), _reference_logprobs(episodes)
            )
            penalties = np.float32(self._train.kl_coef) * np.concatenate(list(log_ratios))
        return Experience(
            rewards=np.array([episode.score.reward for episode in episodes]),
            groups=np.array([episode.group for episode in episodes]),
            lengths=np.array([len(episode.trajectory.token_ids) for episode in episodes]),
            penalties=penalties,
            values=values,
        )

    def _weights(self, experience: Experience) -> Floats:
        """What each token of an episode counts for, out of the whole update."""
        lengths = experience.lengths
        counts = lengths * len(lengths) if self._train.average == "sequence" else lengths.sum()
        return (np.ones(len(lengths)) / counts).astype(np.float32)

    def _policy_batch(self, batch: EpisodeBatch, advantages: Sequence[Floats]) -> EpisodeBatch:
        batch = batch.adding(
            advantages=advantages, sampler_logprobs=_sampler_logprobs(batch.episodes)
        )
        if self._loss.kl_coef:
            return batch.adding(reference_logprobs=_reference_logprobs(batch.episodes))
        # With no advantage and no KL loss, an episode adds nothing to the loss or its gradient.
        # One always stays, since Adam's momentum moves the weights even at a zero gradient.
        return batch.select([i for i, own in enumerate(advantages) if own.any()] or [0])

    async def _update_policy(self, batch: EpisodeBatch) -> Metrics:
        if self._train.passes > 1:
            old = await self._policy.forward(batch, self._loss.temperature)
            batch = batch.adding(old_logprobs=batch.split(old))
        rate = self._train.learning_rate
        return _summarise(
            [await self._policy.step(batch, rate, self._loss) for _ in range(self._train.passes)]
        )

    async def _update_critic(self, batch: EpisodeBatch) -> Metrics:
        assert self._critic is not None
        train, loss = self._train, ValueLoss(clip=self._train.value_clip)
        rate = (
            train.learning_rate
            if train.critic_learning_rate == "auto"
            else train.critic_learning_rate
        )
        metrics = _summarise(
            [await self._critic.step(batch, rate, loss) for _ in range(train.passes)]
        )
        return {f"critic/{name}": value for name, value in metrics.items()}

    def _count_skips(self, metrics: Metrics) -> None:
        skipped = metrics["skipped_updates"] or metrics.get("critic/skipped_updates")
        self._skips = self._skips + 1 if skipped else 0
        if self._skips == _MOST_SKIPS_IN_A_ROW:
            raise QuartetError(
                f"the gradient was not finite in {self._skips} steps in a row; lower "
                "train.learning_rate, or look for huge rewards"
            )


def _summarise(passes: Sequence[StepResponse]) -> Metrics:
    """The first pass's figures, since only it sees the weights that sampled."""
    return {
        **dict(sorted(passes[0].metrics.items())),
        "skipped_updates": sum(not response.applied for response in passes),
    }
