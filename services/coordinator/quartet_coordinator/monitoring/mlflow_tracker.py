"""Metrics for MLflow. A thread sends them, so that no step waits for the server."""

import hashlib
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from quartet.errors import summary
from quartet.url_secrets import hide_secrets
from quartet_coordinator.console import report
from quartet_coordinator.monitoring.rows import Row
from quartet_coordinator.storage.folder import RunFolder

# MLflow reads the first three when it is imported. The thread does its own retrying.
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
}
_ID_TAG, _STEP_TAG = "quartet.id", "quartet.last_step"
_DEFAULT_EXPERIMENT = "0"
_MAX_NAME, _MAX_VALUE = 250, 6000
_ROWS_PER_CALL = 10
_RETRY_SECONDS, _CLOSING_SECONDS = 5, 30


def mlflow_name(name: str) -> str:
    """Returns a name that MLflow takes. A hash keeps apart those that would become alike."""
    name = name.replace("@", "_at_")
    parts = re.sub(r"[^\w.\- /]", "_", name).split("/")
    taken = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    if taken == name and len(name) <= _MAX_NAME:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{taken[: _MAX_NAME - 7]}-{digest}"


def _without_keys(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", hide_secrets(text))


def _parameters(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields the settings by dotted key, without `extra_body`, where some APIs take a key."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield mlflow_name(key), _without_keys(str(value))[:_MAX_VALUE]
    elif not key.endswith(".extra_body"):
        for name, item in value.items():
            yield from _parameters(item, f"{key}.{name}".lstrip("."))


class _Entry(NamedTuple):
    row: Row
    milliseconds: int
    is_replayed: bool  # If so, the server may have it from an earlier start.


class MLflow:
    """The MLFLOW_ environment variables choose the server, the credentials and the experiment."""

    def __init__(self, folder: RunFolder, hyperparameters: dict[str, Any]) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        import mlflow

        self._mlflow = mlflow
        self._id, self._name = folder.public_id, folder.path.name
        self._parameters = dict(_parameters(hyperparameters))
        self._run_id, self._last_step = "", -1
        self._unsent = deque[_Entry]()
        self._status = ""  # It is set when the run ends.
        self._has_news, self._is_closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_sending, name="mlflow", daemon=True)
        self._thread.start()

    def rewind(self, rows: Iterable[Row]) -> None:
        """Sends the rows that MLflow lacks. It drops none, so a repeated step has two points."""
        for row in rows:
            self._queue(row, is_replayed=True)

    def add(self, row: Row) -> None:
        self._queue(row, is_replayed=False)

    def _queue(self, row: Row, *, is_replayed: bool) -> None:
        self._unsent.append(_Entry(row, time.time_ns() // 10**6, is_replayed))
        self._has_news.set()

    def close(self) -> None:
        """Waits while rows go out. The exception being handled, if any, gives the run's status."""
        error = sys.exception()
        failure = "FAILED" if isinstance(error, Exception) else "KILLED"
        self._status = failure if error else "FINISHED"
        self._is_closing.set()
        self._has_news.set()
        waiting = sys.maxsize
        while self._thread.is_alive() and len(self._unsent) < waiting:
            waiting = len(self._unsent)
            self._thread.join(_CLOSING_SECONDS)
        if self._unsent:
            report("MLflow lacks some of the steps. They are sent if the run is resumed.")

    def _keep_sending(self) -> None:
        is_failing = False
        while True:
            self._has_news.clear()
            is_last = self._is_closing.is_set()
            try:
                self._send(is_last=is_last)
            # The stores raise their drivers' own exceptions.
            except Exception as error:
                if not is_failing:
                    reason = _without_keys(summary(error))
                    report(f"Cannot log to MLflow, and will keep trying: {reason}")
                if self._is_closing.is_set():
                    return
                is_failing = True
                self._is_closing.wait(_RETRY_SECONDS)
                continue
            if is_last:
                return
            if is_failing:
                report("MLflow has caught up.")
            is_failing = False
            self._has_news.wait()

    def _send(self, *, is_last: bool) -> None:
        from mlflow.entities import Metric, RunTag

        self._run_id = self._run_id or self._open_run()
        client = self._mlflow.MlflowClient()
        while self._unsent:
            entries = [self._unsent[at] for at in range(min(len(self._unsent), _ROWS_PER_CALL))]
            metrics, last_step = [], self._last_step
            for row, milliseconds, is_replayed in entries:
                step = int(row["step"] or 0)
                if step > last_step or not is_replayed:
                    last_step = step
                    metrics += [
                        Metric(mlflow_name(name), value, milliseconds, step)
                        for name, value in row.items()
                        if name != "step" and value is not None
                    ]
            if metrics:
                client.log_batch(self._run_id, metrics, synchronous=True)
                tag = RunTag(_STEP_TAG, str(last_step))
                client.log_batch(self._run_id, tags=[tag], synchronous=True)
            self._last_step = last_step
            for _ in entries:
                self._unsent.popleft()
        if is_last:
            client.set_terminated(self._run_id, self._status)

    def _open_run(self) -> str:
        """Finds or makes the MLflow run. Its parameters are fixed, so a change becomes a tag."""
        from mlflow.entities import Param, RunTag

        client = self._mlflow.MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or _DEFAULT_EXPERIMENT
        if name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
        if runs := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{self._id}'"):
            run = runs[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            run = client.create_run(experiment, tags={_ID_TAG: self._id}, run_name=self._name)
        self._last_step = int(run.data.tags.get(_STEP_TAG, -1))
        stored, settings = run.data.params, self._parameters.items()
        client.log_batch(
            run.info.run_id,
            params=[Param(key, value) for key, value in settings if key not in stored],
            tags=[
                RunTag(key, value)
                for key, value in settings
                if key in run.data.tags or stored.get(key, value) != value
            ],
            synchronous=True,
        )
        return str(run.info.run_id)
