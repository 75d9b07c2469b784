"""Which evaluation metrics a run tracks, and which of them chooses the best checkpoint.

Each is named by its key after `eval/`, and has a sign: 1 if more is better, and otherwise -1.
"""

from collections.abc import Collection, Mapping, Sequence

from quartet_coordinator.evaluation.suites import SUITES
from quartet_coordinator.metrics.results import is_cost
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import EvalConfig

HELD_OUT, EXAMPLES = "held-out", "examples"


def watched_metrics(settings: EvalConfig) -> dict[str, int]:
    """Returns the metrics that are measured but never trained on."""
    suites = (suite for suite in settings.suites if suite.suite != "reward")
    signs = {f"{suite.title}/{SUITES[suite.suite].main}": 1 for suite in suites}
    return signs | {reward.title: -1 if reward.weight < 0 else 1 for reward in settings.rewards}


def ranked_metrics(settings: EvalConfig, scorers: Sequence[RewardConfig]) -> dict[str, int]:
    """Returns the metrics that may choose the best checkpoint, with the preferred one first."""
    suites, signs = settings.suites, dict[str, int]()
    for suite in (suite for suite in suites if suite.suite != "reward"):
        names = SUITES[suite.suite].main, SUITES[suite.suite].fallback_metric
        signs |= {f"{suite.title}/{name}": 1 for name in names if name}
    signs |= watched_metrics(settings) | {"reward": 1}
    signs |= {f"{suite.title}/reward": 1 for suite in suites} | {"loss": -1, "nll": -1}
    if (best := settings.best) in ("auto", "none"):
        return signs
    title, _, rest = best.partition("/")
    name = rest if any(suite.title == title for suite in suites) else best
    less_is_better = is_cost(name, scorers) or name in ("ungraded", "truncated")
    return {best: signs.get(best, -1 if less_is_better else 1)}


def main_metric(ranked: Mapping[str, int], metrics: Collection[str]) -> tuple[str, int] | None:
    """Returns the first of the ranked metrics that an evaluation has, with its sign."""
    return next(((name, sign) for name, sign in ranked.items() if f"eval/{name}" in metrics), None)


def comparable(earlier: str, current: str) -> bool:
    """Returns whether the conditions are equal, as far as the earlier evaluation recorded them."""
    return current.startswith(earlier)
