"""Recording a step's metrics: the journal, the trackers, alerts, and which step is best."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quartet_coordinator.evaluation.tracked import comparable, main_metric
from quartet_coordinator.metrics.results import Result
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.monitoring.alerts.watchdog import Alert, StoppedByAlert, Watchdog
from quartet_coordinator.monitoring.trackers import Tracker
from quartet_coordinator.settings.watching import AlertsConfig
from quartet_coordinator.storage.checkpoints import BestMetric, Checkpoints
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.journal import Journal, read_lines
from quartet_coordinator.training.evaluator import EvalSettings


def _split_at_step(path: Path, step: int) -> tuple[int, dict[str, Any]]:
    """Returns a journal file's size without its lines from `step` on, and the first such line."""
    size = 0
    with path.open("rb") as file:
        for line in file:
            if line.strip() and (record := json.loads(line))["step"] >= step:
                return size, record
            size += len(line)
    return size, {}


@dataclass(eq=False, repr=False)
class Recorder:
    _folder: RunFolder
    journal: Journal
    _checkpoints: Checkpoints
    _trackers: Sequence[Tracker]
    _eval: EvalSettings
    _alert_settings: AlertsConfig
    _new_watchdog: Callable[[int], Watchdog]

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Cuts the journal back to a checkpoint's `sizes`, and replays it. Call this first."""
        self.journal.rewind(sizes)
        # Evaluations up to this step had other prompts or other settings.
        earlier, current = read_lines(self._folder.evaluations), self._eval.conditions
        others = (e["step"] for e in earlier if not comparable(e["conditions"], current))
        stale = max(others, default=-1)
        best = self._checkpoints.best()
        self.best = best if best and best.step > stale else None
        self._watchdog, self._alerts = self._new_watchdog(stale), list[Alert]()
        for row in read_lines(self._folder.metrics):
            self._observe(row["step"], row)
        for tracker in self._trackers:
            tracker.rewind(read_lines(self._folder.metrics))

    def add_results(self, step: int, results: Sequence[Result]) -> None:
        self.journal.add_results(step, results, self._eval.conditions)

    def record(self, step: int, metrics: Metrics) -> list[Alert]:
        row = self.journal.add_metrics(step, metrics)
        for tracker in self._trackers:
            tracker.add(row)
        if self._eval.table.best != "none" and (main := main_metric(self._eval.ranked, metrics)):
            name, sign = main
            value = row[f"eval/{name}"]
            if value is not None and self._beats_best(name, sign * value):
                self.best = BestMetric(step=step, name=name, value=sign * value)
        self._observe(step, row)
        for alert in self._alerts:
            self.journal.add_alert(asdict(alert))
        return self._alerts

    def _beats_best(self, name: str, value: float) -> bool:
        """An evaluation that lacks the best one's metric cannot beat it by a lower-ranked one."""
        names = list(self._eval.ranked)
        if self.best is None or self.best.name not in names:
            return True
        return (-names.index(name), value) > (-names.index(self.best.name), self.best.value)

    def last_record(self, step: int) -> tuple[dict[str, float | None], dict[str, int]]:
        """Returns the latest step's metrics, and the journal's sizes before they were added."""
        sizes, metrics, alerts = self.journal.sync(), self._folder.metrics, self._folder.alerts
        sizes[metrics.name], row = _split_at_step(metrics, step)
        if alerts.exists():
            sizes[alerts.name], _ = _split_at_step(alerts, step)
        return row, sizes

    def _observe(self, step: int, row: dict[str, float | None]) -> None:
        self._alerts = self._watchdog.observe(step, row, self.journal.latest_samples)
        if self._alert_settings.stop:
            self._checkpoints.keep_for(step - self._alert_settings.window, self._watchdog.peaks)

    def raise_if_stopped(self) -> None:
        """It checks the latest step's alerts, so that a stopped run stays so when it is resumed."""
        if stops := [alert for alert in self._alerts if alert.kind in self._alert_settings.stop]:
            raise StoppedByAlert(min(stops, key=lambda alert: alert.since))
