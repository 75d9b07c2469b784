"""Advantages for episodes of several turns and agents, from any algorithm's estimator."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quartet.batch import Floats, Offsets
from quartet_coordinator.algorithms.base import Estimate, Experience
from quartet_coordinator.algorithms.shaping import whiten
from quartet_coordinator.types import Rollout

Estimator = Callable[[Experience], Estimate]


def advantage_group_ids(episodes: Sequence[Rollout]) -> Offsets:
    ids: dict[tuple[int, str], int] = {}
    return np.array([ids.setdefault(episode.advantage_group, len(ids)) for episode in episodes])


def by_token(estimate: Estimator, experience: Experience, episodes: Sequence[Rollout]) -> Estimate:
    """For an estimator that discounts by token: a turn's reward falls on its last token."""
    if not any(any(episode.turn_rewards) for episode in episodes):
        return estimate(experience)
    penalties = np.zeros(experience.offsets[-1], np.float32)
    ends = np.cumsum(np.concatenate([episode.turn_lengths for episode in episodes])) - 1
    penalties[ends] = -np.concatenate([episode.turn_rewards for episode in episodes])
    if experience.penalties is not None:
        penalties += experience.penalties
    return estimate(replace(experience, penalties=penalties))


def by_turn(estimate: Estimator, experience: Experience, episodes: Sequence[Rollout]) -> Estimate:
    """Turn k is estimated as if G_k = r_k + discount G_{k+1} were the episode's reward, where the
    last r includes the episode's own. One that ended earlier counts with that reward alone.
    """
    discount = experience.config.environment.turn_discount
    if discount == 1 and not any(any(episode.turn_rewards) for episode in episodes):
        return estimate(experience)
    counts = np.array([len(episode.turn_lengths) for episode in episodes])
    turns = np.concatenate(
        [np.repeat(np.arange(len(e.turn_lengths)), e.turn_lengths) for e in episodes]
    )
    advantages, to_go = np.zeros(len(turns), np.float32), experience.rewards
    for turn in reversed(range(counts.max())):
        earned = [e.turn_rewards[turn] if turn < len(e.turn_rewards) else 0 for e in episodes]
        to_go = earned + np.where(turn < counts - 1, discount, 1) * to_go
        found = estimate(replace(experience, rewards=to_go)).advantages
        advantages[turns == turn] = found[turns == turn]
    return Estimate(advantages)


def whiten_by_role(
    advantages: Floats, episodes: Sequence[Rollout], lengths: Offsets, *, scale: bool = True
) -> Floats:
    """Each role of each environment has a baseline and a scale of its own."""
    ids: dict[object, int] = {}
    roles = (e.dialogue and (e.dialogue.environment, e.dialogue.role) for e in episodes)
    owners = np.repeat(np.array([ids.setdefault(r, len(ids)) for r in roles], np.int32), lengths)
    whitened = np.empty_like(advantages)
    for role in ids.values():
        own = advantages[owners == role].astype(np.float64)
        whitened[owners == role] = whiten(own) if scale else own - own.mean()
    return whitened
