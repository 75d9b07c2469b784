"""One function for each kind of alert. Each looks at the run's history, and may find something."""

import math
import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import NormalDist, median

from quartet_coordinator.config.unused import inapplicable_settings
from quartet_coordinator.evaluation.tracked import watched_metrics
from quartet_coordinator.settings.schema import Config

Row = Mapping[str, float | None]
# What keeps a policy near its reference: the first in reinforcement learning, the second in DPO.
_STAY_CLOSE = "raise train.kl_coef", "raise train.beta"


@dataclass(frozen=True)
class Finding:
    message: str
    evidence: Mapping[str, float]
    advice: str
    since: int | None = None  # the last step that was sound, if not the one before the window


@dataclass(frozen=True)
class _Reading:
    step: int
    value: float  # signed, so that more is better
    margin: float  # half its interval
    reward: float


@dataclass
class History:
    """The run's first window of steps, its last two, and the readings of each watched figure."""

    config: Config
    stale: int  # readings up to this step do not count
    first: list[Row] = field(default_factory=list)
    recent: deque[Row] = field(default_factory=deque)
    readings: dict[str, list[_Reading]] = field(default_factory=dict)

    def add(self, step: int, row: Row) -> None:
        window = self.config.alerts.window
        self.first += [row] * (len(self.first) < window)
        self.recent.append(row)
        if len(self.recent) > 2 * window:
            self.recent.popleft()
        for name, sign in watched_metrics(self.config.eval).items():
            for measured_at, prefix in ((0, "eval/before"), (step, "eval")):
                value, low, high = (
                    row.get(f"{prefix}/{name}{end}") for end in ("", "/low", "/high")
                )
                reward = row.get(f"{prefix}/reward")
                reward = self._median("reward/mean", -window, None) if reward is None else reward
                if (
                    measured_at > self.stale
                    and value is not None
                    and low is not None
                    and high is not None
                ):
                    reading = _Reading(measured_at, sign * value, (high - low) / 2, reward)
                    self.readings.setdefault(name, []).append(reading)

    def advice(self, *remedies: str) -> str:
        """Joins the remedies, without any that names a setting which this run would refuse."""
        refused = inapplicable_settings(self.config).keys()
        *usable, last = [
            remedy for remedy in remedies if not refused & re.findall(r"\w+\.\w+", remedy)
        ]
        return f"{', '.join(usable)}, or {last}" if usable else last

    def _median(self, key: str, start: int, stop: int | None) -> float:
        return _median(list(self.recent)[start:stop], key)

    def trend(self, key: str) -> tuple[float, float, float]:
        """Medians at the start, a window ago and now. They are NaN, so that no comparison holds,
        for a figure that the run lacks or until it has had two windows.
        """
        window = self.config.alerts.window
        if len(self.recent) < 2 * window:
            return math.nan, math.nan, math.nan
        return (
            _median(self.first, key),
            self._median(key, 0, window),
            self._median(key, window, None),
        )


def _median(rows: list[Row], key: str) -> float:
    values = [value for row in rows if (value := row.get(key)) is not None]
    return median(values) if values else math.nan


def reward_hacking(history: History) -> Finding | None:
    for name, readings in history.readings.items():
        start, now, peak = (
            readings[0],
            readings[-1],
            max(readings, key=lambda reading: reading.value),
        )
        # By luck, at most one run in a hundred has any two readings so far apart.
        z = NormalDist().inv_cdf(1 - 0.01 / max(1, math.comb(len(readings), 2)))
        chance = z / 1.96 * math.hypot(peak.margin, now.margin)
        gain = now.reward - start.reward
        if peak.value - now.value > chance and gain > 0 and now.reward >= peak.reward - gain / 10:
            sign = watched_metrics(history.config.eval)[name]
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
        # The clipping binds only from a step's second update on.
        clips = history.config.train.passes * history.config.train.mini_batches > 1
        remedies = history.advice(
            "lower train.learning_rate",
            "raise train.entropy_coef",
            *["raise train.clip_high"] * clips,
            *_STAY_CLOSE,
        )
        return Finding(
            f"entropy fell from {start:.3g} to {now:.3g} nats, so the policy has stopped exploring",
            {"before": start, "now": now},
            f"unless the task is solved, {remedies}",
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
    target = history.config.train.kl_target
    if now > max(1.5 * before, 4 * target if target else history.config.alerts.kl):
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
