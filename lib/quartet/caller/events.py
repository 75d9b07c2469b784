"""What a callback is told."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal["step", "evaluation", "checkpoint", "alert"]


@dataclass
class Event:
    kind: Kind
    step: int  # It is 0 for the evaluation before training.
    # These are a step's line of `metrics.jsonl`, or an evaluation's `eval/...` part of it.
    metrics: Mapping[str, float] = field(default_factory=dict)
    checkpoint: Path | None = None  # its folder
    alert: Mapping[str, Any] | None = None  # as in `alerts.jsonl`
    stage: str = ""  # its name, if the config has stages
    stops: bool = field(default=False, repr=False)

    def stop(self) -> None:
        """Ends the run at this step, with its evaluation, its checkpoint and its `model/`."""
        self.stops = True


Callback = Callable[[Event], object]
