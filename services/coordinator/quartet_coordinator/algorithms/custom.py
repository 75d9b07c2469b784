"""A user's own estimator, in place of the algorithm's."""

from collections.abc import Callable

import numpy as np

from quartet.caller.link import caller_of
from quartet.caller.references import is_in_caller
from quartet.errors import QuartetError
from quartet.functions import FunctionFile
from quartet_coordinator.algorithms.base import Algorithm, Doubles, Estimate, Experience


def load_estimator(reference: str) -> Callable[[Experience], Doubles]:
    if is_in_caller(reference):
        caller = caller_of(reference)
        return lambda given: caller.call("estimate", reference=reference, experience=given)
    file = FunctionFile.read(reference)
    function = file.load()

    def call(experience: Experience) -> Doubles:
        try:
            return np.asarray(function(experience), np.float64)
        except Exception as error:
            raise QuartetError(
                f"the estimator {file.name} raised {file.describe(error)}"
            ) from error

    return call


def users_estimator(reference: str, algorithm: Algorithm) -> Callable[[Experience], Estimate]:
    function, name = load_estimator(reference), reference.rpartition(":")[2]

    def estimate(experience: Experience) -> Estimate:
        advantages = function(experience)
        if advantages.shape == experience.rewards.shape:
            advantages = experience.returns(advantages).astype(np.float64)
        if advantages.shape != (experience.offsets[-1],) or not np.isfinite(advantages).all():
            raise QuartetError(
                f"the estimator {name} must give one finite number per episode or per token"
            )
        returns = algorithm.checked_estimate(experience).returns if algorithm.has_critic else None
        return Estimate(advantages.astype(np.float32), returns)

    return estimate
