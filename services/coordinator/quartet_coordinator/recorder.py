"""All that becomes of a step's figures: the journal, trackers, alerts, and which step is best."""

from collections.abc import Sequence

from quartet_coordinator.alerts.watchdog import Alert, StoppedByAlert, Watchdog
from quartet_coordinator.evaluation import conditions, main_figure
from quartet_coordinator.metrics import Metrics
from quartet_coordinator.plan import Plan
from quartet_coordinator.results import Result
from quartet_coordinator.run.checkpoints import Quality
from quartet_coordinator.run.journal import Journal, read_lines
from quartet_coordinator.run.trackers import Tracker


class Recorder:
    """Made once the journal has gone back to the step that the run goes on from."""

    def __init__(self, plan: Plan, journal: Journal, trackers: Sequence[Tracker]) -> None:
        self._config, self._checkpoints = plan.config, plan.checkpoints
        self._journal, self._trackers, self._conditions = journal, trackers, conditions(plan)
        # Evaluations up to this step were of other prompts, or by other settings.
        earlier = read_lines(plan.folder.evaluations)
        stale = max((e["step"] for e in earlier if e["conditions"] != self._conditions), default=-1)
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
        if self._config.eval.best != "none" and (main := main_figure(self._config, metrics)):
            name, sign = main
            value, best = row[f"eval/{name}"], self.best
            if value is not None and (not best or best.name != name or sign * value > best.value):
                self.best = Quality(step=step, name=name, value=sign * value)
        self._observe(step, row)
        for alert in self._alerts:
            self._journal.add_alert(alert.record)
        return self._alerts

    def _observe(self, step: int, row: dict[str, float | None]) -> None:
        self._alerts = self._watchdog.observe(step, row, self._journal.latest_samples)
        if self._config.alerts.stop:
            self._checkpoints.keep_for(step - self._config.alerts.window, self._watchdog.peaks)

    def heed_alerts(self) -> None:
        """Those of the latest step, so that a run which was stopped stays so when it is resumed."""
        if stops := [own for own in self._alerts if own.kind in self._config.alerts.stop]:
            raise StoppedByAlert(min(stops, key=lambda alert: alert.since))
