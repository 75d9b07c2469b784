"""Settings in the form that the contracts take."""

from typing import TypeVar

from quartet.v1 import types_pb2
from quartet_coordinator.config.schema import Config

T = TypeVar("T")


def unless_auto(setting: T | str) -> T | None:
    return None if isinstance(setting, str) else setting


def model_spec(name: str, config: Config) -> types_pb2.ModelSpec:
    precision = config.model.precision.replace("auto", "unspecified")
    return types_pb2.ModelSpec(
        name=name, precision=types_pb2.Precision.Value(f"PRECISION_{precision.upper()}")
    )
