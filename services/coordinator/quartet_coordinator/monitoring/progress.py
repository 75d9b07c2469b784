"""What a run shows: a progress bar on a terminal, and a line per step elsewhere."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from statistics import median

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from quartet_coordinator.console import say
from quartet_coordinator.evaluation.tracked import watched_metrics
from quartet_coordinator.metrics.results import Result
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.settings.schema import EvalConfig

# The first three if anything is sampled, and else the rest.
_SHOWN = [
    ("reward/mean", "reward"),
    ("kl", "KL"),
    ("teacher_kl", "teacher KL"),
    ("loss", "loss"),
    ("accuracy", "accuracy"),
]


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

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        with contextlib.nullcontext() if self._bar.disable else self._bar:
            yield

    def step(self, step: int, steps: int, metrics: Metrics) -> None:
        self._seconds.append(metrics["time/step"])
        left = timedelta(seconds=round(median(self._seconds) * (steps - step)))
        parts = []
        for key, label in _SHOWN[:3] if "reward/mean" in metrics else _SHOWN[3:]:
            if key in metrics:
                parts.append(f"{label} {metrics[key]:z.3f}")
        status = "  ".join([*parts, f"{metrics['time/step']:.1f} s", f"{left} left"])
        if self._bar.disable:
            say(f"step {step}/{steps}  {status}")
        self._bar.update(self._task, total=steps, completed=step, description=status, refresh=True)
        if metrics.get("skipped_updates") or metrics.get("critic/skipped_updates"):
            say(f"step {step}: the gradient was not finite, so the update was skipped")
        if dropped := metrics.get("dropped_episodes"):
            say(f"step {step}: {dropped:.0f} of its episodes were dropped; the log has the causes")
        self.held_out(metrics, f"after step {step}")

    def held_out(self, metrics: Metrics, when: str) -> None:
        names = ["reward", "loss", "accuracy", *watched_metrics(self._eval)]
        for suite in self._eval.suites:
            names += [f"{suite.title}/{name}" for name in ("reward", "win_rate")]
        for name in names:
            if (key := f"eval/{name}") in metrics:
                low, high = metrics.get(f"{key}/low"), metrics.get(f"{key}/high")
                interval = "" if low is None or high is None else f" (95%: {low:.3f} to {high:.3f})"
                say(f"held-out {name} {when}: {metrics[key]:.3f}{interval}")


def say_caveats(results: Sequence[Result]) -> None:
    for result in results:
        for caveat in result.caveats():
            say(f"{result.suite}: {caveat}")
