"""Conditional SFT: learn every response, given a prompt that holds its score."""

from dataclasses import replace

from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.supervised import sft
from quartet_coordinator.data import readers

CONDITIONAL_SFT = Algorithm(
    "conditional-sft",
    None,
    sft.DEFAULTS,
    objective=replace(sft.OBJECTIVE, read=readers.scored_demonstrations, conditions=True),
)
