"""All that becomes of a step's figures: the journal, trackers, alerts, and which step is best."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quartet_coordinator.evaluation.tracked import main_metric, ranked_metrics
from quartet_coordinator.metrics.results import Result
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.monitoring.alerts.watchdog import Alert, StoppedByAlert, Watchdog
from quartet_coordinator.monitoring.trackers import Tracker
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.storage.checkpoints import BestMetric
from quartet_coordinator.storage.journal import Journal, read_lines
from quartet_coordinator.training.evaluator import comparable


def _split_at_step(path: Path, step: int) -> tuple[int, dict[str, Any]]:
    """The size of a journal file without its lines from `step` on, and the first such line."""
    size = 0
    with path.open("rb") as file:
        for line in file:
            if line.strip() and (record := json.loads(line))["step"] >= step:
                return size, record
            size += len(line)
    return size, {}


class Recorder:
    """Made once the journal has gone back to the step that the run goes on from."""

    def __init__(
        self, plan: Preflight, journal: Journal, trackers: Sequence[Tracker], conditions: str
    ) -> None:
        self._config, self._checkpoints, self._folder = plan.config, plan.checkpoints, plan.folder
        self._journal, self._trackers, self._conditions = journal, trackers, conditions
        # Evaluations up to this step were of other prompts, or by other settings.
        earlier = read_lines(plan.folder.evaluations)
        others = (e["step"] for e in earlier if not comparable(e["conditions"], self._conditions))
        stale = max(others, default=-1)
        best = plan.checkpoints.best()
        self.best = best if best and best.step > stale else None
        self._watchdog, self._alerts = Watchdog(plan.config, stale), list[Alert]()
        for row in read_lines(plan.folder.metrics):
            self._observe(row["step"], row)
        for tracker in trackers:
            tracker.rewind(read_lines(plan.folder.metrics))

    def add_results(self, step: int, results: Sequence[Result]) -> None:
        self._journal.add_results(step, results, self._conditions)

    def record(self, step: int, metrics: Metrics) -> list[Alert]:
        row = self._journal.add_metrics(step, metrics)
        for tracker in self._trackers:
            tracker.add(row)
        if self._config.eval.best != "none" and (main := main_metric(self._config, metrics)):
            name, sign = main
            value = row[f"eval/{name}"]
            if value is not None and self._beats_best(name, sign * value):
                self.best = BestMetric(step=step, name=name, value=sign * value)
        self._observe(step, row)
        for alert in self._alerts:
            self._journal.add_alert(alert.record)
        return self._alerts

    def _beats_best(self, name: str, value: float) -> bool:
        """An evaluation that lacks the best one's figure cannot displace it by a lesser figure."""
        names = list(ranked_metrics(self._config))
        if self.best is None or self.best.name not in names:
            return True
        return (-names.index(name), value) > (-names.index(self.best.name), self.best.value)

    def last_record(self, step: int) -> tuple[dict[str, float | None], dict[str, int]]:
        """The metrics of the latest step, and the journal's sizes from before they were added."""
        sizes, metrics, alerts = self._journal.sync(), self._folder.metrics, self._folder.alerts
        sizes[metrics.name], row = _split_at_step(metrics, step)
        if alerts.exists():
            sizes[alerts.name], _ = _split_at_step(alerts, step)
        return row, sizes

    def _observe(self, step: int, row: dict[str, float | None]) -> None:
        self._alerts = self._watchdog.observe(step, row, self._journal.latest_samples)
        if self._config.alerts.stop:
            self._checkpoints.keep_for(step - self._config.alerts.window, self._watchdog.peaks)

    def heed_alerts(self) -> None:
        """Those of the latest step, so that a run which was stopped stays so when it is resumed."""
        if stops := [own for own in self._alerts if own.kind in self._config.alerts.stop]:
            raise StoppedByAlert(min(stops, key=lambda alert: alert.since))
