"""REINFORCE++ (arXiv 2501.03262): PPO without a critic."""

from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience


def estimate(experience: Experience) -> Estimate:
    """A_t is the reward to go. Whitening over the step then supplies the baseline."""
    return Estimate(experience.returns(experience.rewards))


REINFORCE_PP = Algorithm(
    "reinforce++",
    estimate,
    defaults={
        "train": {"kl_coef": 0.01, "kl_in": "reward", "average": "token", "whiten_advantages": True}
    },
    discounts=True,
)
