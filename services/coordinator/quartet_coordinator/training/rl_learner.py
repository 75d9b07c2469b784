"""Reinforcement learning: from scored rollouts to advantages, and from those to updates."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quartet.batch import Floats
from quartet.client.trainer import TrainerClient
from quartet.concurrency import together
from quartet.kl import kl_estimate
from quartet_coordinator.algorithms import credit
from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience
from quartet_coordinator.algorithms.custom import users_estimator
from quartet_coordinator.algorithms.policy_loss import kl_estimator, policy_loss
from quartet_coordinator.algorithms.schedules import adapted_kl_coef, lr_multiplier
from quartet_coordinator.algorithms.shaping import shape_rewards
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.training.minibatches import LearnerSettings, LogprobGapError, Updates
from quartet_coordinator.training.rollout_batch import RolloutBatch
from quartet_coordinator.types import Rollout

_Job = Callable[[], Coroutine[None, None, Metrics]]


@dataclass(frozen=True)
class Targets:
    batch: RolloutBatch
    estimate: Estimate
    values: Floats | None  # the critic's, before the step
    metrics: Metrics


def _present(parts: Sequence[Floats | None]) -> list[Floats]:
    return [part for part in parts if part is not None]


class RLLearner:
    def __init__(
        self,
        algorithm: Algorithm,
        settings: LearnerSettings,
        state: LearnerState,
        policy: TrainerClient,
        critic: TrainerClient | None = None,
        *,
        base_is_reference: bool = False,
    ) -> None:
        """With `base_is_reference`, the reference is the policy with its adapter switched off."""
        self._algorithm, self._settings, self.state = algorithm, settings, state
        self._policy, self._critic, self._base_is_reference = policy, critic, base_is_reference
        self._train = train = settings.train
        users = users_estimator(train.estimator, algorithm) if train.estimator else None
        self._estimate = users or algorithm.checked_estimate
        self._loss = policy_loss(train, settings.rollout.temperature)

    async def targets(self, items: Sequence[Rollout], step: int) -> Targets:
        """Shapes the rewards, takes the KL penalty from them, and estimates the advantages."""
        batch = await self._with_reference(RolloutBatch(items))
        experience, metrics = await self._with_penalties(await self._experience(batch), batch)
        assign = credit.by_token if self._algorithm.discounts else credit.by_turn
        estimate = assign(self._estimate, experience, items)
        if how := self._train.whiten_advantages:
            scale = how != "centre"
            whitened = credit.whiten_by_role(estimate.advantages, items, batch.lengths, scale=scale)
            estimate = replace(estimate, advantages=whitened)
        return Targets(batch, estimate, experience.values, metrics)

    async def update(self, targets: Targets, step: int, steps: int) -> Metrics:
        """Updates the policy and any critic, and then adapts the KL coefficient."""
        train, batch, estimate = self._train, targets.batch, targets.estimate
        multiplier, kl_coef = lr_multiplier(train, step, steps), self.state.kl_coef
        updates, jobs = Updates(self._settings, step, multiplier), list[_Job]()
        if step > train.critic_warmup:
            inputs = batch.adding(advantages=batch.split(estimate.advantages))
            if kl_coef and train.kl_in == "loss":
                self._loss.kl_coef = kl_coef
                references = _present([rollout.reference_logprobs for rollout in batch.rollouts])
                inputs = inputs.adding(reference_logprobs=references)
            jobs.append(partial(updates.of_policy, self._policy, inputs, self._loss))
        if self._critic and estimate.returns is not None and targets.values is not None:
            returns, values = batch.split(estimate.returns), batch.split(targets.values)
            inputs = batch.adding(returns=returns, old_values=values)
            jobs.append(partial(updates.of_critic, self._critic, inputs))
        metrics = dict(targets.metrics)
        for part in await self._run(jobs):
            metrics |= part
        metrics["learning_rate"] = multiplier * train.learning_rate
        if "kl" in metrics:
            metrics["kl_coef"] = kl_coef
            kl_coef = adapted_kl_coef(train, kl_coef, metrics["kl"], len(batch.rollouts))
            self.state = self.state.model_copy(update={"kl_coef": kl_coef})
        return metrics

    async def _with_reference(self, batch: RolloutBatch) -> RolloutBatch:
        if not self._base_is_reference:
            return batch
        logprobs = await self._policy.forward(batch, self._loss.temperature, without_adapter=True)
        pairs = zip(batch.rollouts, batch.split(logprobs), strict=True)
        return RolloutBatch([replace(rollout, reference_logprobs=part) for rollout, part in pairs])

    async def _experience(self, batch: RolloutBatch) -> Experience:
        settings = self._settings
        rewards, moments = shape_rewards(batch.rollouts, settings.shaping, self.state.rewards)
        self.state = self.state.model_copy(update={"rewards": moments})
        return Experience(
            rewards,
            groups=credit.advantage_group_ids(batch.rollouts),
            lengths=batch.lengths,
            values=await self._critic.forward(batch, 1) if self._critic else None,
            gamma=settings.train.gamma,
            gae_lambda=settings.train.gae_lambda,
            advantage_clip=settings.shaping.advantage_clip,
            turn_discount=settings.turn_discount,
        )

    async def _with_penalties(
        self, experience: Experience, batch: RolloutBatch
    ) -> tuple[Experience, Metrics]:
        """Adds the log-ratios to a teacher, and a KL penalty that is not part of the loss."""
        train, rollouts, metrics = self._train, batch.rollouts, {}
        penalises = train.kl_coef and train.kl_in != "loss"
        if not (penalises or self._algorithm.has_teacher):
            return experience, {}
        logprobs = await self._current_logprobs(batch)
        if teacher := _present([rollout.teacher_logprobs for rollout in rollouts]):
            log_ratios = np.concatenate(teacher) - logprobs
            metrics["teacher_kl"] = -float(log_ratios.mean(dtype=np.float64))
            experience = replace(experience, teacher_log_ratios=log_ratios)
        if not penalises:
            return experience, metrics
        log_ratios = logprobs - np.concatenate(_present([r.reference_logprobs for r in rollouts]))
        metrics["kl"] = float(kl_estimate(log_ratios, "k3").mean(dtype=np.float64))
        penalties = np.float32(self.state.kl_coef) * kl_estimate(log_ratios, kl_estimator(train))
        if train.kl_in == "reward":
            return replace(experience, penalties=penalties), metrics
        totals = np.add.reduceat(penalties, experience.offsets[:-1], dtype=np.float64)
        return replace(experience, rewards=experience.rewards - totals), metrics

    async def _current_logprobs(self, batch: RolloutBatch) -> Floats:
        """Returns log-probabilities over the whole vocabulary. Usually the sampler gave them."""
        if self._settings.rollout.max_staleness or self._settings.rollout.kept_tokens:
            return await self._policy.forward(batch, self._loss.temperature)
        return np.concatenate([rollout.trajectory.logprobs for rollout in batch.rollouts])

    async def _run(self, jobs: Sequence[_Job]) -> list[Metrics]:
        """Runs the jobs at once, unless they share a device and would only add up their memory."""
        devices = self._policy.loaded.devices
        if not self._critic or any(device in devices for device in self._critic.loaded.devices):
            return [await job() for job in jobs]
        errors = []

        async def run(job: _Job) -> Metrics:
            try:
                return await job()
            except LogprobGapError as error:
                # The critic is about to be saved, so its call must end and not be cancelled.
                errors.append(error)
                return {}

        parts = await together(map(run, jobs))
        if errors:
            raise errors[0]
        return parts
