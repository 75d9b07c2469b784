"""REINFORCE++ with a baseline (arXiv 2501.03262): centred by group, then whitened over the step."""

from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.rl import dr_grpo

REINFORCE_PP_BASELINE = Algorithm(
    "reinforce++-baseline",
    dr_grpo.estimate,
    defaults={
        "train": {
            "kl_coef": 0.01,
            "kl_in": "loss",
            "kl_estimator": "k2",
            "average": "token",
            "whiten_advantages": True,
        }
    },
    compares_samples=True,
)
