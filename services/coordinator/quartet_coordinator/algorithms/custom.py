"""A user's own estimator, in place of the algorithm's."""

from collections.abc import Callable

import numpy as np

from quartet.errors import QuartetError
from quartet.functions import FunctionFile
from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience


def users_estimator(reference: str, algorithm: Algorithm) -> Callable[[Experience], Estimate]:
    file = FunctionFile.read(reference)
    function = file.load()

    def estimate(experience: Experience) -> Estimate:
        try:
            advantages = np.asarray(function(experience), np.float64)
        except Exception as error:
            raise QuartetError(
                f"the estimator {file.name} raised {file.describe(error)}"
            ) from error
        if advantages.shape == experience.rewards.shape:
            advantages = experience.returns(advantages).astype(np.float64)
        if advantages.shape != (experience.offsets[-1],) or not np.isfinite(advantages).all():
            raise QuartetError(
                f"the estimator {file.name} must give one finite number per episode or per token"
            )
        returns = algorithm.checked_estimate(experience).returns if algorithm.has_critic else None
        return Estimate(advantages.astype(np.float32), returns)

    return estimate
