"""RLOO (arXiv 2402.14740): a whole response is one action."""

import numpy as np

from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience


def estimate(experience: Experience) -> Estimate:
    """A = R - the mean of the group's other rewards, which is n / (n - 1) times R - mean R."""
    sizes = experience.group_sizes
    advantages = experience.centred_rewards * sizes / np.maximum(sizes - 1, 1)
    return Estimate(experience.returns(advantages))


RLOO = Algorithm(
    "rloo",
    estimate,
    defaults={"train": {"kl_coef": 0.05, "kl_in": "score", "average": "sum"}},
    compares_samples=True,
)
