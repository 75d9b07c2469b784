"""GRPO (arXiv 2402.03300)."""

import numpy as np

from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience

# Far above the rounding noise in rewards of order 1, which would otherwise be scaled up to 1.
_EPSILON = 1e-6


def estimate(experience: Experience) -> Estimate:
    """A = (R - mean R) / std R, over the group and with the sample standard deviation."""
    centred = experience.centred_rewards
    variance = experience.group_sums(centred**2) / np.maximum(experience.group_sizes - 1, 1)
    return Estimate(experience.returns(centred / (np.sqrt(variance) + _EPSILON)))


GRPO = Algorithm(
    "grpo",
    estimate,
    defaults={"train": {"kl_coef": 0.04, "kl_in": "loss", "average": "sequence"}},
    compares_samples=True,
)
