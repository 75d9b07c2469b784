"""What an algorithm is, and the arithmetic that several share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quartet.batch import Floats, Offsets, offsets_of
from quartet.errors import QuartetError
from quartet.v1.trainer_pb2 import HEAD_POLICY, Head
from quartet_coordinator.algorithms.objective import Objective
from quartet_coordinator.types import Example, Rollout

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Experience:
    """This is an estimator's input: a step's S rollouts, with their N sampled tokens end to end."""

    rewards: Doubles  # [S], after shaping
    groups: Offsets  # [S], the id of each rollout's advantage group
    lengths: Offsets  # [S]
    penalties: Floats | None = None  # [N], to be taken from each token's reward
    values: Floats | None = None  # [N], the critic's
    teacher_log_ratios: Floats | None = None  # [N], log p_teacher - log p
    # These are the settings of the same names.
    gamma: float = 1.0
    gae_lambda: float = 0.95
    advantage_clip: float | None = None
    turn_discount: float = 1.0

    @cached_property
    def offsets(self) -> Offsets:
        return offsets_of(self.lengths)

    def spread(self, per_rollout: Doubles) -> Floats:
        return np.repeat(per_rollout.astype(np.float32), self.lengths)

    def _clipped(self, final: Doubles) -> Doubles:
        limit = self.advantage_clip
        return final if limit is None else final.clip(-limit, limit)

    def token_rewards(self, final: Doubles) -> Doubles:
        """Returns [N] rewards: minus each token's penalty, plus `final` on a rollout's last."""
        rewards = np.zeros(self.offsets[-1])
        rewards[self.offsets[1:] - 1] = self._clipped(final)
        return rewards if self.penalties is None else rewards - self.penalties

    def discounted(self, terms: Doubles, factor: float) -> Doubles:
        """Returns the [N] sums G_t = terms_t + factor G_{t+1}, within each rollout."""
        sums = terms.copy()
        ends = self.offsets[1:]
        for back in range(2, self.lengths.max() + 1):
            tokens = ends[self.lengths >= back] - back
            sums[tokens] += factor * sums[tokens + 1]
        return sums

    def returns(self, final: Doubles) -> Floats:
        """Returns each token's reward to go, [N], if the rollouts end with the rewards `final`."""
        if self.penalties is None and self.gamma == 1:
            return self.spread(self._clipped(final))
        return self.discounted(self.token_rewards(final), self.gamma).astype(np.float32)

    def group_sums(self, per_rollout: Doubles) -> Doubles:
        """Returns the sum over each rollout's group, [S]."""
        _, index = np.unique(self.groups, return_inverse=True)
        return np.bincount(index, per_rollout).astype(np.float64)[index]

    @property
    def group_sizes(self) -> Doubles:
        return self.group_sums(np.ones(len(self.rewards)))

    @property
    def centred_rewards(self) -> Doubles:
        """This is each reward minus its group's mean, [S]."""
        # Subtracting the group's first reward makes a group of equal rewards exactly 0.
        _, first, index = np.unique(self.groups, return_index=True, return_inverse=True)
        shifted: Doubles = self.rewards - self.rewards[first][index]
        return shifted - self.group_sums(shifted) / self.group_sizes


@dataclass(frozen=True)
class Estimate:
    advantages: Floats  # [N]
    returns: Floats | None = None  # [N], what the critic is trained towards


@dataclass(frozen=True)
class Algorithm:
    """An RL algorithm has an `estimate` of advantages, and a supervised one has an `objective`.

    A supervised one reads its examples from the data or, with `select`, picks one from each group.
    """

    name: str
    estimate: Callable[[Experience], Estimate] | None
    defaults: Mapping[str, Mapping[str, object]]  # by section
    has_critic: bool = False
    has_teacher: bool = False
    compares_samples: bool = False  # it needs at least two samples of each prompt
    discounts: bool = False  # it discounts by token, with `gamma`
    objective: Objective | None = None
    select: Callable[[Sequence[Rollout]], Example | None] | None = None

    @property
    def samples(self) -> bool:
        return bool(self.estimate or self.select)

    @property
    def head(self) -> Head.ValueType:
        return self.objective.head if self.objective else HEAD_POLICY

    def checked_estimate(self, experience: Experience) -> Estimate:
        assert self.estimate is not None
        estimate, tokens = self.estimate(experience), int(experience.offsets[-1])
        needed = [estimate.advantages, *([estimate.returns] if self.has_critic else [])]
        if any(array is None or array.shape != (tokens,) for array in needed):
            raise QuartetError(
                f"{self.name} must estimate one number for each of the {tokens} tokens; "
                "`experience.returns` makes those from one for each rollout"
            )
        return estimate
