"""All that becomes of a step's figures: the journal, trackers, alerts, and which step is best."""

from collections.abc import Sequence

from quartet_coordinator.alerts.watchdog import Alert, Watchdog
from quartet_coordinator.evaluation import main_figure
from quartet_coordinator.metrics import Metrics
from quartet_coordinator.plan import Plan
from quartet_coordinator.run.checkpoints import Quality
from quartet_coordinator.run.journal import Journal, read_lines
from quartet_coordinator.run.trackers import Tracker


class Recorder:
    """Made once the journal has gone back to the step that the run goes on from."""

    def __init__(self, plan: Plan, journal: Journal, trackers: Sequence[Tracker]) -> None:
        self._config, self._checkpoints = plan.config, plan.checkpoints
        self._journal, self._trackers = journal, trackers
        self._watchdog = Watchdog(plan.config, read_lines(plan.folder.metrics))
        self.best = plan.checkpoints.best()
        for tracker in trackers:
            tracker.rewind(read_lines(plan.folder.metrics))

    def record(self, step: int, metrics: Metrics) -> list[Alert]:
        row = self._journal.add_metrics(step, metrics)
        for tracker in self._trackers:
            tracker.add(row)
        if self._config.eval.best != "none" and (main := main_figure(self._config, metrics)):
            name, sign = main
            value, best = row[f"eval/{name}"], self.best
            if value is not None and (not best or best.name != name or sign * value > best.value):
                self.best = Quality(step=step, name=name, value=sign * value)
        alerts = self._watchdog.observe(step, row, self._journal.latest_samples)
        for alert in alerts:
            self._journal.add_alert(alert.record)
        if self._config.alerts.stop:
            sound = [own.since for own in alerts if own.kind in self._config.alerts.stop]
            self._checkpoints.sound_until = min(sound, default=step - self._config.alerts.window)
        return alerts
