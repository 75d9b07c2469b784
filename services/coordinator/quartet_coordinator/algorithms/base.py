"""What an algorithm is, and the arithmetic that several share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from quartet.batch import Floats, Offsets, offsets_of
from quartet.errors import InputError
from quartet_coordinator.config.schema import Config, Train

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Experience:
    """A step's S episodes, whose N sampled tokens lie end to end."""

    rewards: Doubles  # [S]
    groups: Offsets  # [S], the id of each episode's group
    lengths: Offsets  # [S]
    penalties: Floats | None = None  # [N], to be taken from each token's reward
    values: Floats | None = None  # [N], the critic's

    @cached_property
    def offsets(self) -> Offsets:
        return offsets_of(self.lengths)

    def spread(self, per_episode: Doubles) -> Floats:
        return np.repeat(per_episode.astype(np.float32), self.lengths)

    def token_rewards(self, final: Doubles) -> Doubles:
        """[N]: less the penalty on each token, plus `final` on each episode's last."""
        rewards = np.zeros(self.offsets[-1])
        rewards[self.offsets[1:] - 1] = final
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
        """[N]: each token's undiscounted reward to go, if episodes end with the rewards `final`."""
        if self.penalties is None:
            return self.spread(final)
        return self.discounted(self.token_rewards(final), 1).astype(np.float32)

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


def whiten(values: Doubles) -> Floats:
    whitened: Doubles = (values - values.mean()) / np.sqrt(values.var() + 1e-8)
    return whitened.astype(np.float32)


@dataclass(frozen=True)
class Estimate:
    advantages: Floats  # [N]
    returns: Floats | None = None  # [N], what the critic is trained towards


@dataclass(frozen=True)
class Algorithm:
    name: str
    estimate: Callable[[Experience, Train], Estimate]
    defaults: Mapping[str, object]  # for [train]
    has_critic: bool = False
    compares_samples: bool = False

    def check(self, config: Config) -> None:
        if self.compares_samples and config.rollout.samples_per_prompt < 2:
            raise InputError(
                f"{self.name} compares the responses to a prompt, so rollout.samples_per_prompt "
                "must be 2 or more"
            )
