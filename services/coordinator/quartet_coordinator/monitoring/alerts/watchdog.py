"""Raises alerts. They follow from the metrics alone, so a resumed run raises the same ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace

from quartet.errors import QuartetError
from quartet_coordinator.console import excerpt, report, say
from quartet_coordinator.monitoring.alerts.detectors import DETECTORS, DetectorSettings, History
from quartet_coordinator.monitoring.rows import Row

_Samples = Sequence[Mapping[str, Any]]
_EXAMPLES = 3
# A kind is raised again only after it has been absent for so many windows.
_QUIET_WINDOWS = 4


@dataclass(frozen=True)
class Alert:
    step: int
    kind: str
    since: int  # This is the last step that is taken to be sound.
    message: str
    evidence: Mapping[str, float]
    advice: str
    examples: _Samples

    def announce(self) -> None:
        report(f"alert at step {self.step}, {self.kind}: {self.message}")
        if self.examples:
            reward, response = self.examples[0]["reward"], self.examples[0]["response"]
            say(f"  for example, at a reward of {reward:.3g}: {excerpt(response)}")
        say(f"  what to try: {self.advice}")
        attributes = {f"quartet.{name}": value for name, value in self.evidence.items()}
        trace.get_current_span().add_event("alert", {"quartet.kind": self.kind, **attributes})


class StoppedByAlert(QuartetError):
    def __init__(self, alert: Alert) -> None:
        super().__init__(f"alerts.stop ended the run at step {alert.step}, for {alert.kind}")
        self.alert = alert


class Watchdog:
    def __init__(self, settings: DetectorSettings, stale: int = -1) -> None:
        """Evaluations up to the step `stale` cannot be compared with later ones."""
        self._settings, self._history = settings.alerts, History(settings, stale)
        self._detectors = [detect for detect in DETECTORS if detect.__name__ in settings.kinds]
        self._last_seen: dict[str, int] = {}

    @property
    def peaks(self) -> list[int]:
        """These are the steps at which each watched metric was at its best."""
        readings = self._history.readings.values()
        return [max(series, key=lambda reading: reading.value).step for series in readings]

    def observe(self, step: int, row: Row, samples: _Samples = ()) -> list[Alert]:
        """Returns the step's new alerts. A kind that stops the run counts as new every time."""
        self._history.add(step, row)
        window, alerts = self._settings.window, []
        for detect in self._detectors:
            if not (finding := detect(self._history)):
                continue
            kind = detect.__name__
            last, self._last_seen[kind] = self._last_seen.get(kind), step
            if last is None or step - last > _QUIET_WINDOWS * window or kind in self._settings.stop:
                since = step - window if finding.since is None else finding.since
                details = finding.message, finding.evidence, finding.advice
                alerts.append(Alert(step, kind, since, *details, _examples(samples, kind)))
        return alerts


def _examples(samples: _Samples, kind: str) -> _Samples:
    """Returns the best rewarded samples, or for truncation the longest, one for each prompt."""
    by_length = kind == "truncation"
    ranked = sorted(samples, key=lambda s: len(s["response"]) if by_length else s["reward"])
    best: dict[int, Mapping[str, Any]] = {}
    for sample in reversed(ranked):
        best.setdefault(sample["prompt_id"], sample)
    return list(best.values())[:_EXAMPLES]
