"""Means over prompts, with 95% intervals. A prompt's samples count as one draw."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Z = 1.959964
# Student's 97.5th percentile at the degrees of freedom for which the series below is too rough.
_FEW_DEGREES = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445}
_RIDGE = 1e-2


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float


def student_quantile(degrees: int) -> float:
    """Approximates the 97.5th percentile of Student's t by the Cornish-Fisher series."""
    if degrees < 5:
        return _FEW_DEGREES.get(degrees, math.inf)
    z = _Z
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96
    last = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + sum(term / degrees**power for power, term in enumerate((*terms, last), 1))


def wilson_interval(share: float, count: float, z: float = _Z) -> tuple[float, float]:
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return max(0, centre - spread), min(1, centre + spread)


def _deviations(values: ArrayLike, weights: ArrayLike) -> tuple[float, NDArray[np.float64]]:
    """Returns the weighted mean, and what each prompt adds to its error."""
    x, w = np.asarray(values, np.float64), np.asarray(weights, np.float64)
    mean = float(np.average(x, weights=w))
    return mean, w * (x - mean) / w.sum()


def _around(mean: float, deviations: NDArray[np.float64]) -> Interval:
    if (count := len(deviations)) < 2:
        return Interval(mean, -math.inf, math.inf)
    spread = student_quantile(count - 1) * math.sqrt(deviations @ deviations * count / (count - 1))
    return Interval(mean, mean - spread, mean + spread)


def mean_interval(values: ArrayLike, weights: ArrayLike, *, share: bool = True) -> Interval:
    """Returns Student's interval, or for shares Wilson's at the effective number of trials."""
    x, (mean, deviations) = np.asarray(values, np.float64), _deviations(values, weights)
    if not (share and x.min() >= 0 and x.max() <= 1):
        return _around(mean, deviations)
    mean, variance = min(1, mean), float(deviations @ deviations)
    if variance < 1e-20 or np.isin(x, (0, 1)).all():
        count = len(x) if variance < 1e-20 else mean * (1 - mean) / variance
        return Interval(mean, *wilson_interval(mean, count))
    count = mean * (1 - mean) / variance * (len(x) - 1) / len(x)
    return Interval(mean, *wilson_interval(mean, count, student_quantile(len(x) - 1)))


def paired_change(
    before: tuple[ArrayLike, ArrayLike], after: tuple[ArrayLike, ArrayLike]
) -> Interval:
    """Returns the change in the mean. Each side holds the same prompts' values and weights."""
    (old, old_deviations), (new, new_deviations) = _deviations(*before), _deviations(*after)
    return _around(new - old, new_deviations - old_deviations)


def narrowest_paired_change(
    before: tuple[ArrayLike, ArrayLike], after: tuple[ArrayLike, ArrayLike], known: ArrayLike
) -> Interval:
    """Returns `paired_change` with an interval to whose width only the `known` prompts add.

    The others hold assumed values, whose spread must not hide a change among the known ones.
    """
    mask = np.asarray(known, bool)
    deviations = np.zeros(len(mask))
    if mask.any():
        for sign, (values, weights) in ((-1, before), (1, after)):
            x, w = np.asarray(values, np.float64), np.asarray(weights, np.float64)
            deviations[mask] += sign * _deviations(x[mask], w[mask])[1] * w[mask].sum() / w.sum()
    return _around(paired_change(before, after).value, deviations)


def pass_at(k: int, samples: int, passed: int) -> float:
    """Estimates without bias the chance that one of k samples passes (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def at_equal_length(
    wins: ArrayLike, weights: ArrayLike, longer: ArrayLike
) -> NDArray[np.float64] | None:
    """Fits logit P(win) = a + b tanh(longer / its deviation), as in arXiv 2404.04475.

    Each prompt gets sigmoid(a) plus its influence on that. So their weighted mean is the win rate
    at equal length, and they give its interval and its paired changes like any other score.
    Returns None unless a tenth of the gaps are small or go the other way, since no fit could
    otherwise tell length from merit.
    """
    y, w, gap = (np.asarray(array, np.float64) for array in (wins, weights, longer))
    if np.mean(gap * np.sign(gap.mean()) <= gap.std() / 2) < 0.1:
        return None
    if not (gap.std() and y.std()):
        return y
    x, penalty = np.stack([np.ones(len(y)), np.tanh(gap / gap.std())], 1), np.diag([0, _RIDGE])
    fitted = np.zeros(2)
    for _ in range(100):
        p = 1 / (1 + np.exp(-x @ fitted))
        inverse = np.linalg.pinv((x.T * w * p * (1 - p)) @ x + penalty)
        fitted += np.clip(inverse @ (x.T @ (w * (y - p)) - penalty @ fitted), -1, 1)
    rate = 1 / (1 + math.exp(-fitted[0]))
    influence = rate * (1 - rate) * w.sum() * (x @ inverse[0]) * (y - p)
    values: NDArray[np.float64] = rate + influence - np.average(influence, weights=w)
    return values
