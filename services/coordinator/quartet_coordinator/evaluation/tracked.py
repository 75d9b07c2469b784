"""Which evaluation metrics a run tracks, and which of them chooses the best checkpoint."""

from collections.abc import Collection

from quartet_coordinator.evaluation.suites import SUITES
from quartet_coordinator.metrics.results import (
    is_cost,
)
from quartet_coordinator.settings.schema import Config

HELD_OUT, EXAMPLES = "held-out", "examples"


def watched_metrics(config: Config) -> dict[str, int]:
    """Those that are measured but never trained on, by their keys after `eval/`. Each is 1 if
    more is better, and else -1.
    """
    suites = (own for own in config.eval.suites if own.suite != "reward")
    figures = {f"{own.title}/{SUITES[own.suite].main}": 1 for own in suites}
    return figures | {own.title: -1 if own.weight < 0 else 1 for own in config.eval.rewards}


def ranked_metrics(config: Config) -> dict[str, int]:
    """The figures that may choose the best checkpoint, the preferred first, with their signs."""
    suites, signs = config.eval.suites, dict[str, int]()
    for suite in (own for own in suites if own.suite != "reward"):
        names = SUITES[suite.suite].main, SUITES[suite.suite].otherwise
        signs |= {f"{suite.title}/{name}": 1 for name in names if name}
    signs |= watched_metrics(config) | {"reward": 1}
    signs |= {f"{own.title}/reward": 1 for own in suites} | {"loss": -1, "nll": -1}
    if (best := config.eval.best) in ("auto", "none"):
        return signs
    title, _, rest = best.partition("/")
    name = rest if any(own.title == title for own in suites) else best
    less_is_better = is_cost(name, config.scorers) or name in ("ungraded", "truncated")
    return {best: signs.get(best, -1 if less_is_better else 1)}


def main_metric(config: Config, metrics: Collection[str]) -> tuple[str, int] | None:
    """The one that the best checkpoint is kept by, with its sign."""
    ranked = ranked_metrics(config).items()
    return next(((name, sign) for name, sign in ranked if f"eval/{name}" in metrics), None)
