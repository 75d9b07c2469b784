"""DAPO (arXiv 2503.14476): GRPO's advantage, with a higher clip, filtering and a length penalty."""

from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.rl import grpo

DAPO = Algorithm(
    "dapo",
    grpo.estimate,
    defaults={
        "train": {"kl_coef": 0.0, "kl_in": "loss", "average": "token", "clip_high": 0.28},
        "rollout": {"filter": "equal"},
        "shaping": {"overlong_share": 0.2},
    },
    compares_samples=True,
)
