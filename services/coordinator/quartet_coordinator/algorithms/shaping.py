"""From a rollout's score to the reward that is learned from."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from quartet_coordinator.algorithms.base import Doubles
from quartet_coordinator.settings.rewards import ShapingConfig
from quartet_coordinator.types import Rollout

_EPSILON = 1e-8


class Moments(BaseModel, frozen=True):
    """These are the running moments of all the rewards so far."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, values: Doubles) -> "Moments":
        count, share = self.count + len(values), len(values) / (self.count + len(values))
        shift = values.mean() - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * values.var()
        return Moments(count=count, mean=self.mean + share * shift, variance=variance)


def shape_rewards(
    rollouts: Sequence[Rollout], shaping: ShapingConfig, moments: Moments
) -> tuple[Doubles, Moments]:
    """Returns the final rewards, without those of single turns, and the updated moments."""
    rewards = np.array([r.score.reward - sum(r.turn_rewards) for r in rollouts], np.float64)
    if shaping.overlong_share:
        used = np.array([max(r.turn_lengths) / r.prompt.max_new_tokens for r in rollouts])
        rewards -= shaping.overlong_penalty * (1 + (used - 1) / shaping.overlong_share).clip(0, 1)
    unfinished = np.array([not rollout.trajectory.stopped for rollout in rollouts])
    rewards[unfinished] *= shaping.unfinished_scale
    if shaping.unfinished_reward is not None:
        rewards[unfinished] = shaping.unfinished_reward
    if shaping.normalize:
        moments = moments.including(rewards)
        rewards = (rewards - moments.mean) / np.sqrt(moments.variance + _EPSILON)
    if shaping.whiten:
        rewards = rewards.mean() + whiten(rewards)
    return rewards if shaping.clip is None else rewards.clip(-shaping.clip, shaping.clip), moments


def whiten(values: Doubles) -> Doubles:
    whitened: Doubles = (values - values.mean()) / np.sqrt(values.var() + _EPSILON)
    return whitened
