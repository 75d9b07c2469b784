"""Iterative DPO: in each round, DPO on the best and the worst response to each prompt."""

from collections.abc import Sequence

from quartet_coordinator.algorithms import dpo
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.types import Episode, Example


def select(group: Sequence[Episode]) -> Example | None:
    """A group whose rewards are all equal holds no preference."""
    best, worst = (pick(group, key=lambda episode: episode.score.reward) for pick in (max, min))
    return Example([best.tokens, worst.tokens]) if best.score.reward > worst.score.reward else None


ITERATIVE_DPO = Algorithm(
    "iterative-dpo",
    None,
    {**dpo.DEFAULTS, "rollout": {"prompts_per_step": 64}},
    compares_samples=True,
    method=dpo.METHOD,
    select=select,
)
