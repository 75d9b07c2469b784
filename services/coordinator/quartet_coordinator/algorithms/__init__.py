"""The algorithms: one file each, found through this table."""

import difflib

from quartet.errors import InputError
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.grpo import GRPO
from quartet_coordinator.algorithms.ppo import PPO

ALGORITHMS = {algorithm.name: algorithm for algorithm in (GRPO, PPO)}


def find_algorithm(name: object) -> Algorithm:
    if isinstance(name, str) and name in ALGORITHMS:
        return ALGORITHMS[name]
    close = difflib.get_close_matches(str(name).lower(), ALGORITHMS, n=1, cutoff=0.8)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(ALGORITHMS)}"
    raise InputError(f"algorithm: there is no {name!r}; {hint}")
