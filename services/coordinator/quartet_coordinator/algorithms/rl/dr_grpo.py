"""Dr. GRPO (arXiv 2503.20783): GRPO without its divisions by deviation and by length."""

from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience


def estimate(experience: Experience) -> Estimate:
    """A = R - mean R, over the group."""
    return Estimate(experience.returns(experience.centred_rewards))


DR_GRPO = Algorithm(
    "dr-grpo",
    estimate,
    defaults={"train": {"kl_coef": 0.0, "kl_in": "loss", "average": "constant"}},
    compares_samples=True,
)
