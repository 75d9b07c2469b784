"""Advantages for rollouts of several turns and agents, from any algorithm's estimator."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quartet.batch import Floats, Offsets
from quartet_coordinator.algorithms.base import Estimate, Experience
from quartet_coordinator.algorithms.shaping import whiten
from quartet_coordinator.types import Rollout

Estimator = Callable[[Experience], Estimate]


def advantage_group_ids(rollouts: Sequence[Rollout]) -> Offsets:
    ids: dict[tuple[int, str], int] = {}
    return np.array([ids.setdefault(rollout.advantage_group, len(ids)) for rollout in rollouts])


def by_token(estimate: Estimator, experience: Experience, rollouts: Sequence[Rollout]) -> Estimate:
    """Puts each turn's reward on its last token, for an estimator that discounts by token."""
    if not any(any(rollout.turn_rewards) for rollout in rollouts):
        return estimate(experience)
    penalties = np.zeros(experience.offsets[-1], np.float32)
    ends = np.cumsum(np.concatenate([rollout.turn_lengths for rollout in rollouts])) - 1
    penalties[ends] = -np.concatenate([rollout.turn_rewards for rollout in rollouts])
    if experience.penalties is not None:
        penalties += experience.penalties
    return estimate(replace(experience, penalties=penalties))


def by_turn(estimate: Estimator, experience: Experience, rollouts: Sequence[Rollout]) -> Estimate:
    """Turn k is estimated as if G_k = r_k + discount G_{k+1} were the rollout's reward. The
    last r includes the final reward, and a rollout with fewer turns counts with that alone.
    """
    discount = experience.turn_discount
    if discount == 1 and not any(any(rollout.turn_rewards) for rollout in rollouts):
        return estimate(experience)
    counts = np.array([len(rollout.turn_lengths) for rollout in rollouts])
    lengths = [rollout.turn_lengths for rollout in rollouts]
    turns = np.concatenate([np.repeat(np.arange(len(each)), each) for each in lengths])
    advantages, to_go = np.zeros(len(turns), np.float32), experience.rewards
    for turn in reversed(range(counts.max())):
        earned = [r.turn_rewards[turn] if turn < len(r.turn_rewards) else 0 for r in rollouts]
        to_go = earned + np.where(turn < counts - 1, discount, 1) * to_go
        estimated = estimate(replace(experience, rewards=to_go)).advantages
        advantages[turns == turn] = estimated[turns == turn]
    return Estimate(advantages)


def whiten_by_role(
    advantages: Floats, rollouts: Sequence[Rollout], lengths: Offsets, *, scale: bool = True
) -> Floats:
    """Whitens the advantages separately for each role of each environment."""
    ids: dict[object, int] = {}
    roles = (r.dialogue and (r.dialogue.environment, r.dialogue.role) for r in rollouts)
    owners = np.repeat(np.array([ids.setdefault(r, len(ids)) for r in roles], np.int32), lengths)
    whitened = np.empty_like(advantages)
    for role in ids.values():
        values = advantages[owners == role].astype(np.float64)
        whitened[owners == role] = whiten(values) if scale else values - values.mean()
    return whitened
