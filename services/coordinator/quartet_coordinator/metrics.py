"""A step's figures."""

import math
import time
from collections.abc import Mapping, Sequence
from statistics import fmean

from quartet_coordinator.types import Episode

Metrics = dict[str, float]


class Stopwatch:
    """Charges all wall time to one phase or another."""

    def __init__(self) -> None:
        self._mark = time.perf_counter()
        self._phases: Metrics = {}

    def lap(self, phase: str) -> None:
        """The time since the last lap was spent on `phase`."""
        before, self._mark = self._mark, time.perf_counter()
        key = f"time/{phase}"
        self._phases[key] = self._phases.get(key, 0) + self._mark - before

    def take(self) -> Metrics:
        phases, self._phases = self._phases, {}
        return phases


def mean_details(episodes: Sequence[Episode]) -> Metrics:
    values: dict[str, list[float]] = {}
    for episode in episodes:
        for name, value in episode.score.details.items():
            values.setdefault(name, []).append(value)
    return {name: sum(column) / len(column) for name, column in values.items()}


def count_episodes(episodes: Sequence[Episode]) -> int:
    """Each counts once, however many of its agents are here."""
    return len({(e.group, e.dialogue.number) if e.dialogue else e for e in episodes})


def dialogue_metrics(episodes: Sequence[Episode], endings: Mapping[str, int]) -> Metrics:
    kinds = ("failed", "timed_out", "empty", "at_limit/turns", "at_limit/tokens")
    return {
        **{f"episodes/{kind}": endings.get(kind, 0) for kind in kinds},
        "turns/mean": fmean(len(episode.turn_lengths) for episode in episodes),
        "chat_length/mean": fmean(len(episode.tokens.ids) for episode in episodes),
        "prefilled_tokens": sum(episode.trajectory.prefilled for episode in episodes),
    }


def episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    trajectories = [episode.trajectory for episode in episodes]
    ratios = [
        e.trajectory.logprobs.sum(dtype=float) - e.reference_logprobs.sum(dtype=float)
        for e in episodes
        if e.reference_logprobs is not None and not len(e.trajectory.kept_counts)
    ]
    return {
        **({"kl/response": fmean(ratios)} if ratios else {}),
        "reward/mean": fmean(episode.score.reward for episode in episodes),
        **{f"reward/{name}": value for name, value in mean_details(episodes).items()},
        "response_length/mean": fmean(len(trajectory.token_ids) for trajectory in trajectories),
        "response_length/at_limit": fmean(not trajectory.stopped for trajectory in trajectories),
    }


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """At 95%, for a share of so many independent trials."""
    z = 1.959964
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2)) / (1 + z**2 / count)
    return max(0, centre - spread), min(1, centre + spread)


def oldest_version(episodes: Sequence[Episode], current: int) -> int:
    return min((episode.trajectory.policy_version for episode in episodes), default=current)
