"""Other systems' files and names, added through the entry point `quartet.dialects`."""

import functools
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quartet.rewards.function import RewardFunction


class Dialect:
    """A subclass overrides what its system needs."""

    name = ""

    def settings(self) -> Mapping[str, str]:
        """Returns, by the system's name for a setting, Quartet's key or a sentence of advice."""
        return {}

    def before_import(self) -> None:
        """Prepares the process just before a user's file is imported."""

    def function(self, loaded: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Adapts the object that a user's file calls `name` to the form that Quartet calls."""
        return loaded

    def reward(self, function: Callable[..., Any], name: str) -> "RewardFunction | None":
        """Returns how to call a reward function, if its parameters show it to be this system's."""
        return None

    def amend_config(self, config: Any) -> None:
        """Changes another system's reward-model config so that it loads as a classifier's.

        Besides transformers' settings it may set `reward_offsets`, `reward_scales`, `stored_head`
        (the name of its `score` layer in the weights) and `reads_policy_text`.
        """


@functools.cache
def dialects() -> list[Dialect]:
    entries = sorted(entry_points(group="quartet.dialects"), key=lambda entry: entry.name)
    return [entry.load()() for entry in entries]


def adapted(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    for dialect in dialects():
        function = dialect.function(function, name)
    return function
