"""The `Dialect` through which Quartet takes verl's reward functions and names."""

from collections.abc import Callable, Mapping
from typing import Any

from quartet.dialects import Dialect
from quartet_verl.rewards import VerlReward, verl_reward
from quartet_verl.settings import SETTINGS


class Verl(Dialect):
    name = "verl"

    def settings(self) -> Mapping[str, str]:
        return SETTINGS

    def reward(self, function: Callable[..., Any], name: str) -> VerlReward | None:
        return verl_reward(function, name)
