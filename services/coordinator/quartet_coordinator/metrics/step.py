"""A step's metrics."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from quartet_coordinator.types import Rollout, advantage_groups

_INSPECTED = 64

Metrics = dict[str, float]


class Stopwatch:
    """Attributes all wall time to named phases."""

    def __init__(self) -> None:
        self._last_lap = time.perf_counter()
        self._phases: Metrics = {}

    def lap(self, phase: str) -> None:
        before, self._last_lap = self._last_lap, time.perf_counter()
        key = f"time/{phase}"
        self._phases[key] = self._phases.get(key, 0) + self._last_lap - before

    def take(self) -> Metrics:
        phases, self._phases = self._phases, {}
        return phases


def mean_details(rollouts: Sequence[Rollout]) -> Metrics:
    values: dict[str, list[float]] = {}
    for rollout in rollouts:
        for name, value in rollout.score.details.items():
            values.setdefault(name, []).append(value)
    return {name: sum(column) / len(column) for name, column in values.items()}


def count_episodes(rollouts: Sequence[Rollout]) -> int:
    """Counts each episode once, even if several of its agents have a rollout."""
    return len({(r.group, r.dialogue.number) if r.dialogue else r for r in rollouts})


def dialogue_metrics(rollouts: Sequence[Rollout], endings: Mapping[str, int]) -> Metrics:
    kinds = ("failed", "timed_out", "empty", "at_limit/turns", "at_limit/tokens")
    return {
        **{f"episodes/{kind}": endings.get(kind, 0) for kind in kinds},
        "turns/mean": fmean(len(rollout.turn_lengths) for rollout in rollouts),
        "chat_length/mean": fmean(len(rollout.tokens.ids) for rollout in rollouts),
        "prefilled_tokens": sum(rollout.trajectory.prefilled for rollout in rollouts),
    }


def _repetition(rollout: Rollout) -> float:
    """Returns the share of repeated token trigrams in the last answer."""
    ids = rollout.trajectory.token_ids[-rollout.turn_lengths[-1] :][-1024:].tolist()
    runs = list(zip(ids, ids[1:], ids[2:], strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0


def _signal_metrics(rollouts: Sequence[Rollout]) -> Metrics:
    """Measures within groups, since only differences there are learned; without any, overall."""
    groups = [group for group in advantage_groups(rollouts) if len(group) > 1]
    parts = [
        np.array([(r.score.reward, len(r.trajectory.token_ids)) for r in group], np.float64)
        for group in groups or [list(rollouts)]
    ]
    shifted = (part - part[0] for part in parts)
    rewards, lengths = np.concatenate([part - part.mean(0) for part in shifted]).T
    scale = np.linalg.norm(rewards) * np.linalg.norm(lengths)
    return {
        "length_correlation": float(rewards @ lengths / scale) if scale else 0.0,
        "groups_without_signal": fmean(not np.ptp(part[:, 0]) for part in parts),
        "repetition": fmean(map(_repetition, rollouts[:: len(rollouts) // _INSPECTED + 1])),
    }


def episode_metrics(rollouts: Sequence[Rollout]) -> Metrics:
    ratios = [
        r.trajectory.logprobs.sum(dtype=float) - r.reference_logprobs.sum(dtype=float)
        for r in rollouts
        if r.reference_logprobs is not None and not len(r.trajectory.kept_counts)
    ]
    return {
        **({"kl/response": fmean(ratios)} if ratios else {}),
        "reward/mean": fmean(rollout.score.reward for rollout in rollouts),
        **{f"reward/{name}": value for name, value in mean_details(rollouts).items()},
        "response_length/mean": fmean(len(rollout.trajectory.token_ids) for rollout in rollouts),
        "response_length/at_limit": fmean(not rollout.trajectory.stopped for rollout in rollouts),
        **_signal_metrics(rollouts),
    }


def oldest_version(rollouts: Sequence[Rollout], current: int) -> int:
    return min((rollout.trajectory.policy_version for rollout in rollouts), default=current)


def waits(metrics: Mapping[str, Any]) -> tuple[float, float]:
    """Splits the trainer's wait into a sampling and a scoring part, in proportion to their times.

    Supervised data only ever waits for frozen models, which counts as scoring.
    """
    wait, sample, score = (metrics.get(f"time/{key}") or 0 for key in ("wait", "sample", "score"))
    share = sample / (sample + score) if sample else 0
    return wait * share, wait * (1 - share)
