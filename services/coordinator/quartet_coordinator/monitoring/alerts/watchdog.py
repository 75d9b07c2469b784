"""Raising alerts. They follow from the metrics alone, so a resumed run raises the same."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from opentelemetry import trace

from quartet.errors import QuartetError
from quartet_coordinator.config.unused import possible_alerts
from quartet_coordinator.console import excerpt, report, say
from quartet_coordinator.monitoring.alerts.detectors import DETECTORS, History, Row
from quartet_coordinator.settings.schema import Config

_EXAMPLES = 3
# A kind is raised again only after it has been absent for so many windows.
_QUIET_WINDOWS = 4


@dataclass(frozen=True)
class Alert:
    step: int
    kind: str
    since: int  # the last step that is taken to be sound
    message: str
    evidence: Mapping[str, float]
    advice: str
    examples: Sequence[Mapping[str, Any]]

    @property
    def record(self) -> dict[str, Any]:
        return asdict(self)

    def announce(self) -> None:
        report(f"alert at step {self.step}, {self.kind}: {self.message}")
        for example in self.examples[:1]:
            say(
                f"  for example, at a reward of {example['reward']:.3g}: {excerpt(example['response'])}"
            )
        say(f"  what to try: {self.advice}")
        attributes = {f"quartet.{name}": value for name, value in self.evidence.items()}
        trace.get_current_span().add_event("alert", {"quartet.kind": self.kind, **attributes})


class StoppedByAlert(QuartetError):
    def __init__(self, alert: Alert) -> None:
        super().__init__(f"alerts.stop ended the run at step {alert.step}, for {alert.kind}")
        self.alert = alert


class Watchdog:
    def __init__(self, config: Config, stale: int = -1) -> None:
        """Evaluations up to the step `stale` cannot be compared with later ones."""
        self._settings, self._history = config.alerts, History(config, stale)
        self._kinds = possible_alerts(config) - set(config.alerts.ignore)
        self._last_seen: dict[str, int] = {}

    @property
    def peaks(self) -> list[int]:
        """The step at which each watched figure was at its best."""
        readings = self._history.readings.values()
        return [max(series, key=lambda reading: reading.value).step for series in readings]

    def observe(
        self, step: int, row: Row, samples: Sequence[Mapping[str, Any]] = ()
    ) -> list[Alert]:
        """A kind that stops the run is raised whenever it is seen."""
        self._history.add(step, row)
        settings, alerts = self._settings, []
        for detector in DETECTORS:
            if (kind := detector.__name__) not in self._kinds or not (
                finding := detector(self._history)
            ):
                continue
            last, self._last_seen[kind] = self._last_seen.get(kind), step
            if (
                last is None
                or step - last > _QUIET_WINDOWS * settings.window
                or kind in settings.stop
            ):
                since = step - settings.window if finding.since is None else finding.since
                examples = _examples(samples, kind)
                alerts.append(
                    Alert(
                        step,
                        kind,
                        since,
                        finding.message,
                        finding.evidence,
                        finding.advice,
                        examples,
                    )
                )
        return alerts


def _examples(samples: Sequence[Mapping[str, Any]], kind: str) -> list[Mapping[str, Any]]:
    """The best rewarded, or else the longest, each to another prompt."""
    by_length = kind == "truncation"
    ranked = sorted(
        samples, key=lambda sample: len(sample["response"]) if by_length else sample["reward"]
    )
    best: dict[int, Mapping[str, Any]] = {}
    for sample in reversed(ranked):
        best.setdefault(sample["prompt_id"], sample)
    return list(best.values())[:_EXAMPLES]
