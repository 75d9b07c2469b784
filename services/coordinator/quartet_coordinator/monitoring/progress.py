"""What a run shows: a progress bar on a terminal, and a line per step elsewhere."""

import contextlib
import sys
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from statistics import median

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from quartet_coordinator.console import say
from quartet_coordinator.evaluation.tracked import watched_metrics
from quartet_coordinator.metrics.results import Result
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.monitoring.rows import with_interval
from quartet_coordinator.settings.schema import EvalConfig

# A method that samples shows the first of these, and any other method shows the second.
_ONLINE_LABELS = {"reward/mean": "reward", "kl": "KL", "teacher_kl": "teacher KL"}
_OFFLINE_LABELS = {"loss": "loss", "accuracy": "accuracy"}


class ProgressDisplay:
    def __init__(self, step: int, steps: int, evaluation: EvalConfig) -> None:
        self._eval = evaluation
        self._seconds: deque[float] = deque(maxlen=10)
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            auto_refresh=False,
            disable=not sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("", total=steps, completed=step)

    def showing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._bar.disable else self._bar

    def step(self, step: int, steps: int, metrics: Metrics) -> None:
        self._seconds.append(metrics["time/step"])
        left = timedelta(seconds=round(median(self._seconds) * (steps - step)))
        labels = _ONLINE_LABELS if "reward/mean" in metrics else _OFFLINE_LABELS
        parts = [f"{labels[key]} {metrics[key]:z.3f}" for key in labels if key in metrics]
        status = "  ".join([*parts, f"{metrics['time/step']:.1f} s", f"{left} left"])
        if self._bar.disable:
            say(f"step {step}/{steps}  {status}")
        self._bar.update(self._task, total=steps, completed=step, description=status, refresh=True)
        if metrics.get("skipped_updates") or metrics.get("critic/skipped_updates"):
            say(f"step {step}: the gradient was not finite, so the update was skipped")
        if dropped := metrics.get("dropped_episodes"):
            say(f"step {step}: {dropped:.0f} of its episodes were dropped; the log has the causes")
        if unscored := metrics.get("unscored_episodes"):
            say(f"step {step}: no reward applies to {unscored:.0f} episodes, which were left out")

    def held_out(self, metrics: Metrics, when: str) -> None:
        names = ["reward", "loss", "accuracy", *watched_metrics(self._eval)]
        for suite in self._eval.suites:
            names += [f"{suite.title}/{name}" for name in ("reward", "win_rate")]
        for name in names:
            value, low, high = with_interval(metrics, f"eval/{name}")
            if value is not None:
                interval = "" if low is None or high is None else f" (95%: {low:.3f} to {high:.3f})"
                say(f"held-out {name} {when}: {value:.3f}{interval}")


def say_caveats(results: Sequence[Result]) -> None:
    for result in results:
        for caveat in result.caveats():
            say(f"{result.suite}: {caveat}")
