"""The `Dialect` through which Quartet takes TRL's reward functions and names."""

from collections.abc import Callable, Mapping
from typing import Any

from quartet.dialects import Dialect
from quartet_trl.rewards import TrlReward, is_for_trl
from quartet_trl.settings import SETTINGS


class TRL(Dialect):
    name = "TRL"

    def settings(self) -> Mapping[str, str]:
        return SETTINGS

    def reward(self, function: Callable[..., Any], name: str) -> TrlReward | None:
        return TrlReward(function, name) if is_for_trl(function, name) else None
