"""Metrics that are read off a process whenever an exporter asks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from opentelemetry.metrics import Observation, get_meter

from quartet.gpus import read_gpus
from quartet.telemetry.activity import activity, idle_share

meter = get_meter("quartet")
_GPU_UNITS = {"utilization": "1", "memory_used": "By", "memory_total": "By", "power": "W"}


def gauge(name: str, unit: str, read: Callable[[], Iterable[Observation]]) -> None:
    meter.create_observable_gauge(f"quartet.{name}", [lambda _: read()], unit)


def watch_gpus(gpus: Sequence[str]) -> None:
    def readings(field: str) -> list[Observation]:
        return [
            Observation(value, {"gpu.uuid": gpu.uuid, "gpu.name": gpu.name})
            for gpu in read_gpus(gpus)
            for descriptor, value in gpu.ListFields()
            if descriptor.name == field
        ]

    for field, unit in _GPU_UNITS.items():
        gauge(f"gpu.{field}", unit, partial(readings, field))


def watch_activity() -> None:
    last = activity.read()

    def idle() -> list[Observation]:
        nonlocal last
        before, last = last, activity.read()
        return [Observation(idle_share(before, last))]

    def total(field: str, _: object) -> list[Observation]:
        return [Observation(getattr(activity.read(), field))]

    gauge("idle_share", "1", idle)
    gauge("calls", "{call}", lambda: [Observation(activity.read().calls)])
    for field, unit in (("tokens", "{token}"), ("scores", "{score}"), ("busy", "s")):
        meter.create_observable_counter(f"quartet.{field}", [partial(total, field)], unit)
