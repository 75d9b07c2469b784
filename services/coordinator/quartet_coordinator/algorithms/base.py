"""What an algorithm is, and the arithmetic that several share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quartet.batch import Floats, Offsets, offsets_of
from quartet_coordinator.algorithms.objective import Objective
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.types import Example, Rollout

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Experience:
    """A step's S episodes, whose N sampled tokens lie end to end."""

    config: Config
    rewards: Doubles  # [S], after shaping
    groups: Offsets  # [S], the id of each episode's group
    lengths: Offsets  # [S]
    penalties: Floats | None = None  # [N], to be taken from each token's reward
    values: Floats | None = None  # [N], the critic's
    teacher_log_ratios: Floats | None = None  # [N], log p_teacher - log p

    @cached_property
    def offsets(self) -> Offsets:
        return offsets_of(self.lengths)

    def spread(self, per_episode: Doubles) -> Floats:
        return np.repeat(per_episode.astype(np.float32), self.lengths)

    def _clipped(self, final: Doubles) -> Doubles:
        limit = self.config.shaping.advantage_clip
        return final if limit is None else final.clip(-limit, limit)

    def token_rewards(self, final: Doubles) -> Doubles:
        """[N]: less the penalty on each token, plus `final` on each episode's last."""
        rewards = np.zeros(self.offsets[-1])
        rewards[self.offsets[1:] - 1] = self._clipped(final)
        return rewards if self.penalties is None else rewards - self.penalties

    def discounted(self, terms: Doubles, factor: float) -> Doubles:
        """[N]: G_t = terms_t + factor G_{t+1}, within each episode."""
        sums = terms.copy()
        ends = self.offsets[1:]
        for back in range(2, self.lengths.max() + 1):
            tokens = ends[self.lengths >= back] - back
            sums[tokens] += factor * sums[tokens + 1]
        return sums

    def returns(self, final: Doubles) -> Floats:
        """[N]: each token's reward to go, if the episodes end with the rewards `final`."""
        gamma = self.config.train.gamma
        if self.penalties is None and gamma == 1:
            return self.spread(self._clipped(final))
        return self.discounted(self.token_rewards(final), gamma).astype(np.float32)

    def group_sums(self, per_episode: Doubles) -> Doubles:
        """[S]: the sum over each episode's group."""
        _, index = np.unique(self.groups, return_inverse=True)
        return np.bincount(index, per_episode).astype(np.float64)[index]

    @property
    def group_sizes(self) -> Doubles:
        return self.group_sums(np.ones(len(self.rewards)))

    @property
    def centred_rewards(self) -> Doubles:
        """[S]: each reward less its group's mean."""
        # Measured from one of its own, a group of equal rewards is exactly 0.
        _, first, index = np.unique(self.groups, return_index=True, return_inverse=True)
        shifted: Doubles = self.rewards - self.rewards[first][index]
        return shifted - self.group_sums(shifted) / self.group_sizes


@dataclass(frozen=True)
class Estimate:
    advantages: Floats  # [N]
    returns: Floats | None = None  # [N], what the critic is trained towards


@dataclass(frozen=True)
class Algorithm:
    """It has an `estimate`, and reinforces; or a `method`, and learns from examples.

    Those come from the data or, with `select`, are picked from each group that is sampled.
    """

    name: str
    estimate: Callable[[Experience], Estimate] | None
    defaults: Mapping[str, Mapping[str, object]]  # by section
    has_critic: bool = False
    has_teacher: bool = False
    compares_samples: bool = False
    discounts: bool = False
    objective: Objective | None = None
    select: Callable[[Sequence[Rollout]], Example | None] | None = None

    @property
    def samples(self) -> bool:
        return bool(self.estimate or self.select)
