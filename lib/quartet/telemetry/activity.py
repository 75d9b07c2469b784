"""What this process has done, for `quartet status` and for metrics."""

import contextlib
import time
from collections.abc import Iterator

from quartet.telemetry.spans import note
from quartet.v1 import info_pb2


class Activity:
    def __init__(self) -> None:
        self._start = self._busy_since = time.monotonic()
        self._totals = info_pb2.Activity()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        totals = self._totals
        if not totals.calls:
            self._busy_since = time.monotonic()
        totals.calls += 1
        try:
            yield
        finally:
            totals.calls -= 1
            if not totals.calls:
                totals.busy += time.monotonic() - self._busy_since

    def count(self, *, tokens: int = 0, scores: int = 0) -> None:
        self._totals.tokens += tokens
        self._totals.scores += scores

    def hold_version(self, version: int) -> None:
        self._totals.policy_version = version
        note(policy_version=version)

    def read(self) -> info_pb2.Activity:
        now, reading = time.monotonic(), info_pb2.Activity()
        reading.CopyFrom(self._totals)
        reading.uptime = now - self._start
        reading.busy += now - self._busy_since if reading.calls else 0
        return reading


def idle_share(before: info_pb2.Activity, now: info_pb2.Activity) -> float:
    return min(1, max(0, 1 - (now.busy - before.busy) / max(now.uptime - before.uptime, 1e-9)))


activity = Activity()
