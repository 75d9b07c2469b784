"""A step's figures."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from quartet_coordinator.types import Rollout, advantage_groups

_INSPECTED = 64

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


def mean_details(episodes: Sequence[Rollout]) -> Metrics:
    values: dict[str, list[float]] = {}
    for episode in episodes:
        for name, value in episode.score.details.items():
            values.setdefault(name, []).append(value)
    return {name: sum(column) / len(column) for name, column in values.items()}


def count_episodes(episodes: Sequence[Rollout]) -> int:
    """Each counts once, however many of its agents are here."""
    return len({(e.group, e.dialogue.number) if e.dialogue else e for e in episodes})


def dialogue_metrics(episodes: Sequence[Rollout], endings: Mapping[str, int]) -> Metrics:
    kinds = ("failed", "timed_out", "empty", "at_limit/turns", "at_limit/tokens")
    return {
        **{f"episodes/{kind}": endings.get(kind, 0) for kind in kinds},
        "turns/mean": fmean(len(episode.turn_lengths) for episode in episodes),
        "chat_length/mean": fmean(len(episode.tokens.ids) for episode in episodes),
        "prefilled_tokens": sum(episode.trajectory.prefilled for episode in episodes),
    }


def _repetition(episode: Rollout) -> float:
    """The share of an answer's runs of three tokens that it has had before."""
    ids = episode.trajectory.token_ids[-episode.turn_lengths[-1] :][-1024:].tolist()
    runs = list(zip(ids, ids[1:], ids[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0


def _signal_metrics(episodes: Sequence[Rollout]) -> Metrics:
    """Within groups, since only differences there are learned from; or else over the step."""
    groups = [own for own in advantage_groups(episodes) if len(own) > 1]
    parts = [
        np.array([(e.score.reward, len(e.trajectory.token_ids)) for e in own], np.float64)
        for own in groups or [list(episodes)]
    ]
    shifted = (part - part[0] for part in parts)
    rewards, lengths = np.concatenate([own - own.mean(0) for own in shifted]).T
    scale = np.linalg.norm(rewards) * np.linalg.norm(lengths)
    return {
        "length_correlation": float(rewards @ lengths / scale) if scale else 0.0,
        "groups_without_signal": fmean(not np.ptp(part[:, 0]) for part in parts),
        "repetition": fmean(map(_repetition, episodes[:: len(episodes) // _INSPECTED + 1])),
    }


def episode_metrics(episodes: Sequence[Rollout]) -> Metrics:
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
        **_signal_metrics(episodes),
    }


def oldest_version(episodes: Sequence[Rollout], current: int) -> int:
    return min((episode.trajectory.policy_version for episode in episodes), default=current)


def waits(metrics: Mapping[str, Any]) -> tuple[float, float]:
    """A step's wait, divided as sampling and scoring took their time. With overlap it is less than
    theirs. A data set's rows only ever wait for frozen models, which counts as scoring.
    """
    wait, sample, score = (metrics.get(f"time/{own}") or 0 for own in ("wait", "sample", "score"))
    share = sample / (sample + score) if sample else 0
    return wait * share, wait * (1 - share)
