"""GSPO (arXiv 2507.18071): GRPO's advantage, with one ratio for each response."""

from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.rl import grpo

GSPO = Algorithm(
    "gspo",
    grpo.estimate,
    defaults={
        "train": {
            "kl_coef": 0.0,
            "kl_in": "loss",
            "average": "sequence",
            "ratio": "sequence",
            "clip": 3e-4,
            "clip_high": 4e-4,
        }
    },
    compares_samples=True,
)
