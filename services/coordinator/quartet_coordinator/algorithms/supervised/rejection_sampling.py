"""Rejection sampling: in each round, SFT on the best response to each prompt."""

from collections.abc import Sequence

from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.supervised import sft
from quartet_coordinator.types import Example, Rollout


def select(group: Sequence[Rollout]) -> Example:
    return Example([max(group, key=lambda rollout: rollout.score.reward).tokens])


REJECTION_SAMPLING = Algorithm(
    "rejection-sampling",
    None,
    {**sft.DEFAULTS, "rollout": {"prompts_per_step": 64, "samples_per_prompt": 4}},
    compares_samples=True,
    objective=sft.OBJECTIVE,
    select=select,
)
