"""Per-token estimates of the KL divergence from the reference, for NumPy arrays and tensors."""

from typing import Any, TypeVar, cast

import numpy as np

Array = TypeVar("Array")

# This bounds the argument of exp(), so that one outlying token cannot overflow the gradient.
LOG_RATIO_LIMIT = 20.0


def kl_estimate(log_ratios: Array, estimator: str) -> Array:
    """Returns k1 = d, k2 = d^2 / 2 or k3 = exp(-d) + d - 1, where d = log p - log p_ref."""
    d: Any = log_ratios
    if estimator == "k1":
        return log_ratios
    if estimator == "k2":
        return cast(Array, d**2 / 2)
    exponent = (-d).clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    # The two forms round differently, and a seed's weights depend on which one each caller gets.
    k3 = np.expm1(exponent) + d if isinstance(d, np.ndarray) else exponent.exp() + d - 1
    return cast(Array, k3)
