"""The `Dialect` through which Quartet takes TRL's reward functions and names."""

from collections.abc import Mapping

from quartet.dialects import Dialect
from quartet_trl.settings import SETTINGS


class TRL(Dialect):
    name = "TRL"

    def settings(self) -> Mapping[str, str]:
        return SETTINGS
