"""Reinforcement: from scored episodes to advantages, and from those to updates."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from quartet.batch import Floats
from quartet.client.trainer import TrainerClient
from quartet.concurrency import together
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.base import Estimate, Experience
from quartet_coordinator.algorithms.credit import (
    advantage_group_ids,
    by_token,
    by_turn,
    whiten_by_role,
)
from quartet_coordinator.algorithms.custom import users_estimator
from quartet_coordinator.algorithms.schedules import (
    adapted_kl_coef,
    kl_estimate,
    kl_estimator,
    lr_multiplier,
)
from quartet_coordinator.algorithms.shaping import shape_rewards
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.roles import base_is_reference
from quartet_coordinator.training.minibatches import LogprobGapError, Updates, policy_loss
from quartet_coordinator.training.rollout_batch import RolloutBatch
from quartet_coordinator.types import Rollout


def _present(parts: Sequence[Floats | None]) -> list[Floats]:
    return [part for part in parts if part is not None]


class RLLearner:
    def __init__(
        self,
        config: Config,
        policy: TrainerClient,
        critic: TrainerClient | None,
        state: LearnerState,
    ) -> None:
        self.state = state
        self._config, self._train = config, config.train
        self._policy, self._critic = policy, critic
        algorithm = ALGORITHMS[config.algorithm]
        own = config.train.estimator
        assert algorithm.estimate is not None
        self._estimate = users_estimator(own, algorithm) if own else algorithm.estimate
        self._credit = by_token if algorithm.discounts else by_turn
        self._loss = policy_loss(config)

    async def update(self, episodes: Sequence[Rollout], step: int, steps: int) -> Metrics:
        train, coef = self._train, self.state.kl_coef
        batch = await self._with_reference(RolloutBatch(episodes))
        estimate, values, metrics = await self.estimate(batch)
        share = lr_multiplier(train, step, steps)
        updates, jobs = Updates(self._config, step, share), []
        if step > train.critic_warmup:
            columns = {"advantages": batch.split(estimate.advantages)}
            if coef and train.kl_in == "loss":
                self._loss.kl_coef = coef
                columns["reference_logprobs"] = _present(
                    [e.reference_logprobs for e in batch.episodes]
                )
            jobs.append(
                partial(updates.of_policy, self._policy, batch.adding(**columns), self._loss)
            )
        if self._critic and estimate.returns is not None and values is not None:
            columns = {"returns": batch.split(estimate.returns), "old_values": batch.split(values)}
            jobs.append(partial(updates.of_critic, self._critic, batch.adding(**columns)))
        for part in await self._run(jobs):
            metrics |= part
        metrics["learning_rate"] = share * train.learning_rate
        if "kl" in metrics:
            metrics["kl_coef"] = coef
            coef = adapted_kl_coef(train, coef, metrics["kl"], len(episodes))
            self.state = self.state.model_copy(update={"kl_coef": coef})
        return metrics

    async def estimate(self, batch: RolloutBatch) -> tuple[Estimate, Floats | None, Metrics]:
        """With the critic's values."""
        experience, metrics = await self._experience(batch)
        estimate = self._credit(self._estimate, experience, batch.episodes)
        if how := self._train.whiten_advantages:
            advantages = whiten_by_role(
                estimate.advantages, batch.episodes, experience.lengths, scale=how != "centre"
            )
            estimate = replace(estimate, advantages=advantages)
        return estimate, experience.values, metrics

    async def _with_reference(self, batch: RolloutBatch) -> RolloutBatch:
        if not base_is_reference(self._config):
            return batch
        temperature = self._config.rollout.temperature
        parts = batch.split(await self._policy.forward(batch, temperature, without_adapter=True))
        pairs = zip(batch.episodes, parts, strict=True)
        return RolloutBatch([replace(episode, reference_logprobs=own) for episode, own in pairs])

    async def _run(
        self, jobs: Sequence[Callable[[], Coroutine[None, None, Metrics]]]
    ) -> list[Metrics]:
        """On shared devices they would only take turns, with both their peaks of memory."""
        devices = self._policy.loaded.devices
        if not self._critic or any(own in devices for own in self._critic.loaded.devices):
            return [await job() for job in jobs]
        stops = []

        async def run(job: Callable[[], Coroutine[None, None, Metrics]]) -> Metrics:
            try:
                return await job()
            except LogprobGapError as error:
                # The critic is about to be saved, so its call must end and not be cancelled.
                stops.append(error)
                return {}

        parts = await together(map(run, jobs))
        if stops:
            raise stops[0]
        return parts

    async def _experience(self, batch: RolloutBatch) -> tuple[Experience, Metrics]:
        episodes, train, metrics = batch.episodes, self._train, {}
        rewards, moments = shape_rewards(episodes, self._config.shaping, self.state.rewards)
        self.state = self.state.model_copy(update={"rewards": moments})
        experience = Experience(
            self._config,
            rewards,
            groups=advantage_group_ids(episodes),
            lengths=np.array([len(episode.trajectory.token_ids) for episode in episodes]),
            values=await self._critic.forward(batch, 1) if self._critic else None,
        )
        penalises = train.kl_coef and train.kl_in != "loss"
        if not (penalises or self._config.model.teacher):
            return experience, {}
        logprobs = await self._current_logprobs(batch)
        if teacher := _present([episode.teacher_logprobs for episode in episodes]):
            log_ratios = np.concatenate(teacher) - logprobs
            metrics["teacher_kl"] = -float(log_ratios.mean(dtype=np.float64))
            experience = replace(experience, teacher_log_ratios=log_ratios)
        if penalises:
            log_ratios = logprobs - np.concatenate(
                _present([e.reference_logprobs for e in episodes])
            )
            metrics["kl"] = float(kl_estimate(log_ratios, "k3").mean(dtype=np.float64))
            penalties = np.float32(self.state.kl_coef) * kl_estimate(
                log_ratios, kl_estimator(train)
            )
            if train.kl_in == "reward":
                return replace(experience, penalties=penalties), metrics
            totals = np.add.reduceat(penalties, experience.offsets[:-1], dtype=np.float64)
            experience = replace(experience, rewards=rewards - totals)
        return experience, metrics

    async def _current_logprobs(self, batch: RolloutBatch) -> Floats:
        """The policy's, over the whole vocabulary. Usually the sampler's are just that."""
        rollout = self._config.rollout
        if rollout.max_staleness or rollout.kept_tokens:
            return await self._policy.forward(batch, rollout.temperature)
        return np.concatenate([episode.trajectory.logprobs for episode in batch.episodes])
