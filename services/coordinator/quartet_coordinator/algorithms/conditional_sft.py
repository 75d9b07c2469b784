"""Conditional SFT: learn every response, given a prompt that holds its score."""

from dataclasses import replace

from quartet_coordinator.algorithms import sft
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.data import readers

CONDITIONAL_SFT = Algorithm(
    "conditional-sft",
    None,
    sft.DEFAULTS,
    method=replace(sft.METHOD, read=readers.scored_demonstrations, conditions=True),
)
