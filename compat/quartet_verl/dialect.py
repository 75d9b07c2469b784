"""The `Dialect` through which Quartet takes verl's reward functions and names."""

from collections.abc import Mapping

from quartet.dialects import Dialect
from quartet_verl.settings import SETTINGS


class Verl(Dialect):
    name = "verl"

    def settings(self) -> Mapping[str, str]:
        return SETTINGS
