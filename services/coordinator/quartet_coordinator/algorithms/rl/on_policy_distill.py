"""On-policy distillation: the teacher grades each token that the policy samples."""

from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience


def estimate(experience: Experience) -> Estimate:
    """A_t = log p_teacher - log p. On average this descends the reverse KL at each position."""
    log_ratios, penalties = experience.teacher_log_ratios, experience.penalties
    assert log_ratios is not None
    return Estimate(log_ratios if penalties is None else log_ratios - penalties)


ON_POLICY_DISTILL = Algorithm(
    "on-policy-distill",
    estimate,
    defaults={"train": {"kl_coef": 0.0, "kl_in": "loss", "average": "token"}},
    has_teacher=True,
)
