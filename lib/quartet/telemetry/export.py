"""Starting and ending a process's log and its exporters."""

import atexit
import logging
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

from opentelemetry import metrics, trace

from quartet.errors import InputError, summary

# A dead collector delays the end of a process by at most this long.
FLUSH_SECONDS = 2
_PACKAGES = ("quartet", *(f"quartet_{s}" for s in ("coordinator", "reward", "rollout", "trainer")))
# Logs stay on their host: they may quote a scorer's error, and so a response.
_SIGNALS = ("TRACES", "METRICS")
_providers: list[Any] = []


def _add_trace_id(record: logging.LogRecord) -> bool:
    context = trace.get_current_span().get_span_context()
    record.trace = f" trace_id={context.trace_id:032x}" if context.is_valid else ""
    return True


def start_logging(path: Path | None = None) -> None:
    handler = logging.FileHandler(path, encoding="utf-8") if path else logging.StreamHandler()
    handler.addFilter(_add_trace_id)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s%(trace)s: %(message)s",
        handlers=[handler],
        force=True,
    )
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


def _exporters(signal: str) -> str:
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    implied = any(map(os.environ.get, endpoints))
    return os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if implied else "none")


def exports() -> bool:
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return not disabled and any(_exporters(s) != "none" for s in _SIGNALS)


def start_exporting(role: str) -> None:
    if _providers or not exports():
        return
    from opentelemetry.sdk._configuration import _OTelSDKConfigurator
    from opentelemetry.sdk.resources import OTELResourceDetector

    for signal in _SIGNALS:
        os.environ[f"OTEL_{signal}_EXPORTER"] = _exporters(signal)
    attributes = {
        "service.name": f"quartet-{role}",
        "service.instance.id": f"{socket.gethostname()}/{os.getpid()}",
        **OTELResourceDetector().detect().attributes,
        "quartet.role": role,
    }
    try:
        _OTelSDKConfigurator().configure(resource_attributes=attributes)
    except Exception as error:
        raise InputError(f"the OTEL_* variables cannot be used: {summary(error)}") from error
    _providers.extend([trace.get_tracer_provider(), metrics.get_meter_provider()])
    for provider in _providers:
        # `shutdown` would retry a dead collector for half a minute.
        atexit.unregister(provider.shutdown)


def flush_exports() -> None:
    deadline = time.monotonic() + FLUSH_SECONDS
    threads = [
        threading.Thread(target=provider.force_flush, daemon=True) for provider in _providers
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
