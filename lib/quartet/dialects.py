"""Other systems' files, which a package makes usable through the entry point `quartet.dialects`."""

import functools
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, Protocol


class Dialect(Protocol):
    def before_import(self) -> None:
        """Prepares the process just before a user's file is imported."""

    def function(self, loaded: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Adapts the object that a user's file calls `name` to the form that Quartet calls."""

    def amend_config(self, config: Any) -> None:
        """Changes another system's reward-model config so that it loads as a classifier's.

        Besides transformers' settings it may set `reward_offsets`, `reward_scales`, `stored_head`
        (the name of its `score` layer in the weights) and `reads_policy_text`.
        """


@functools.cache
def dialects() -> list[Dialect]:
    return [entry.load() for entry in entry_points(group="quartet.dialects")]
