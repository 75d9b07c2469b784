"""Iterative DPO: in each round, DPO on the best and the worst response to each prompt."""

from collections.abc import Sequence

from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.supervised import dpo
from quartet_coordinator.types import Example, Rollout


def select(group: Sequence[Rollout]) -> Example | None:
    """A group whose rewards are all equal holds no preference."""
    best, worst = (pick(group, key=lambda rollout: rollout.score.reward) for pick in (max, min))
    return Example([best.tokens, worst.tokens]) if best.score.reward > worst.score.reward else None


ITERATIVE_DPO = Algorithm(
    "iterative-dpo",
    None,
    {**dpo.DEFAULTS, "rollout": {"prompts_per_step": 64}},
    compares_samples=True,
    objective=dpo.OBJECTIVE,
    select=select,
)
