"""One detector for each kind of alert. Each reads the run's history, and may return a finding."""

import math
import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from statistics import NormalDist, median
from typing import Self

from quartet_coordinator.config.unused import inapplicable_settings, possible_alerts
from quartet_coordinator.evaluation.tracked import watched_metrics
from quartet_coordinator.monitoring.rows import Row, with_interval
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.settings.steps import TrainConfig
from quartet_coordinator.settings.watching import AlertsConfig

# These keep a policy near its reference: the first in reinforcement learning, the second in DPO.
_STAY_CLOSE = "raise train.kl_coef", "raise train.beta"


@dataclass(frozen=True)
class Finding:
    message: str
    evidence: Mapping[str, float]
    advice: str
    since: int | None = None  # This is the last sound step. By default it precedes the window.


@dataclass(frozen=True)
class _Reading:
    step: int
    value: float  # It is signed, so that more is better.
    margin: float  # This is half the width of its interval.
    reward: float


@dataclass(frozen=True)
class DetectorSettings:
    alerts: AlertsConfig
    train: TrainConfig
    watched: Mapping[str, int]  # Each has the sign 1 if more is better, and otherwise -1.
    kinds: Set[str]  # The run can raise these alerts.
    refused: Set[str]  # The run would refuse these config keys.

    @classmethod
    def of(cls, config: Config) -> Self:
        kinds = possible_alerts(config) - set(config.alerts.ignore)
        refused = inapplicable_settings(config).keys()
        return cls(config.alerts, config.train, watched_metrics(config.eval), kinds, refused)


@dataclass
class History:
    """This keeps the run's first window of steps, its last two, and the watched metrics."""

    settings: DetectorSettings
    stale: int  # Readings up to this step do not count.
    first: list[Row] = field(default_factory=list)
    recent: list[Row] = field(default_factory=list)
    readings: dict[str, list[_Reading]] = field(default_factory=dict)

    def add(self, step: int, row: Row) -> None:
        window = self.settings.alerts.window
        self.first = [*self.first, row][:window]
        self.recent = [*self.recent, row][-2 * window :]
        for name, sign in self.settings.watched.items():
            for at, prefix in ((0, "eval/before"), (step, "eval")):
                value, low, high = with_interval(row, f"{prefix}/{name}")
                if (reward := row.get(f"{prefix}/reward")) is None:
                    reward = _median(self.recent[-window:], "reward/mean")
                if at > self.stale and value is not None and low is not None and high is not None:
                    reading = _Reading(at, sign * value, (high - low) / 2, reward)
                    self.readings.setdefault(name, []).append(reading)

    def advice(self, *remedies: str) -> str:
        """Joins the remedies, without any that names a setting which this run would refuse."""
        refused = self.settings.refused
        *usable, last = [r for r in remedies if refused.isdisjoint(re.findall(r"\w+\.\w+", r))]
        return f"{', '.join(usable)}, or {last}" if usable else last

    def trend(self, key: str) -> tuple[float, float, float]:
        """Returns the medians at the start, a window ago and now. They are NaN, so that no
        comparison holds, if the run lacks the metric or has not had two windows yet.
        """
        window, recent = self.settings.alerts.window, self.recent
        if len(recent) < 2 * window:
            return math.nan, math.nan, math.nan
        before, now = _median(recent[:window], key), _median(recent[window:], key)
        return _median(self.first, key), before, now


def _median(rows: list[Row], key: str) -> float:
    values = [value for row in rows if (value := row.get(key)) is not None]
    return median(values) if values else math.nan


def reward_hacking(history: History) -> Finding | None:
    for name, readings in history.readings.items():
        start, now, peak = readings[0], readings[-1], max(readings, key=lambda r: r.value)
        # By luck, at most one run in a hundred has any two readings so far apart.
        z = NormalDist().inv_cdf(1 - 0.01 / max(1, math.comb(len(readings), 2)))
        chance = z / 1.96 * math.hypot(peak.margin, now.margin)
        gain = now.reward - start.reward
        if peak.value - now.value > chance and gain > 0 and now.reward >= peak.reward - gain / 10:
            sign = history.settings.watched[name]
            best, worst = sign * peak.value, sign * now.value
            return Finding(
                f"the reward rose from {start.reward:.3g} to {now.reward:.3g}, but {name} went "
                f"from {best:.3g} at step {peak.step} to {worst:.3g}",
                {"reward_before": start.reward, "reward": now.reward, "best": best, "now": worst},
                history.advice(
                    *_STAY_CLOSE,
                    f"add {name} or its like to [[rewards]]",
                    "take the best checkpoint with `quartet export RUN --best`",
                ),
                peak.step,
            )
    return None


def length_hacking(history: History) -> Finding | None:
    correlation = history.trend("length_correlation")[2]
    start, _, now = history.trend("response_length/mean")
    if correlation**2 > 0.6 and math.copysign(1, correlation) * (now - start) > start / 5:
        return Finding(
            f"length alone explains {correlation**2:.0%} of the differences in reward, and "
            f"responses went from {start:.0f} to {now:.0f} tokens",
            {"correlation": correlation, "length_before": start, "length": now},
            history.advice(
                "see whether the scorer rewards padding or silence",
                "charge for length by shaping.overlong_share",
            ),
        )
    return None


def entropy_collapse(history: History) -> Finding | None:
    start, _, now = history.trend("entropy")
    if now < start / 10:
        remedies = ["lower train.learning_rate", "raise train.entropy_coef"]
        # The clipping binds only from a step's second update on.
        if history.settings.train.passes * history.settings.train.mini_batches > 1:
            remedies.append("raise train.clip_high")
        return Finding(
            f"entropy fell from {start:.3g} to {now:.3g} nats, so the policy has stopped exploring",
            {"before": start, "now": now},
            f"unless the task is solved, {history.advice(*remedies, *_STAY_CLOSE)}",
        )
    return None


def repetition(history: History) -> Finding | None:
    start, _, now = history.trend("repetition")
    if now > start + 0.25:
        return Finding(
            f"{now:.0%} of each response repeats itself, up from {start:.0%}",
            {"before": start, "now": now},
            history.advice(*_STAY_CLOSE, "add a scorer that charges for repetition"),
        )
    return None


def runaway_kl(history: History) -> Finding | None:
    _, before, now = history.trend("kl")
    target = history.settings.train.kl_target
    if now > max(1.5 * before, 4 * target if target else history.settings.alerts.kl):
        return Finding(
            f"KL from the reference grew from {before:.3g} to {now:.3g} nats a token",
            {"before": before, "now": now},
            "raise train.kl_coef, set train.kl_target, or lower train.learning_rate",
        )
    return None


def logprob_gap(history: History) -> Finding | None:
    start, _, now = history.trend("logprob_gap/mean")
    if now > max(3 * start, 0.05):
        return Finding(
            f"the gap between sampler and trainer grew from {start:.2g} to {now:.2g} nats a token",
            {"before": start, "now": now},
            "lower rollout.max_staleness or train.learning_rate, or try another model.precision",
        )
    return None


def no_signal(history: History) -> Finding | None:
    share, reward = history.trend("groups_without_signal")[2], history.trend("reward/mean")[2]
    if share >= 0.9:
        return Finding(
            f"in {share:.0%} of the groups all rewards are equal, at a mean of {reward:.3g}",
            {"share": share, "reward": reward},
            "the prompts are too easy or too hard: change them, give partial credit, or raise "
            "rollout.samples_per_prompt",
        )
    return None


def truncation(history: History) -> Finding | None:
    start, _, now = history.trend("response_length/at_limit")
    if now > start + 0.3:
        return Finding(
            f"{now:.0%} of the responses are cut off at the limit, up from {start:.0%}",
            {"before": start, "now": now},
            history.advice(
                "raise rollout.max_new_tokens",
                "set shaping.overlong_share",
                "set shaping.unfinished_reward",
            ),
        )
    return None


DETECTORS: list[Callable[[History], Finding | None]] = [
    reward_hacking,
    length_hacking,
    entropy_collapse,
    repetition,
    runaway_kl,
    logprob_gap,
    no_signal,
    truncation,
]
