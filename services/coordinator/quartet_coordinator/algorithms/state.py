"""The part of an algorithm's state that a checkpoint holds."""

from pydantic import BaseModel

from quartet_coordinator.algorithms.shaping import Moments


class LearnerState(BaseModel, frozen=True):
    kl_coef: float
    rewards: Moments = Moments()
