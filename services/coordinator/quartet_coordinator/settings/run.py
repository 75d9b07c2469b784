"""The settings for a run's folder, seed and trackers."""

from typing import Annotated, Literal

from pydantic import Field

from quartet_coordinator.settings.section import Section, Text


class RunConfig(Section):
    dir: Text
    """The run folder. By default `runs/` and the config file's name, under the current folder."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The seed for the order of the prompts and for all sampling."""
    logged_samples: Annotated[int, Field(ge=0)] = 1024
    """The most episodes of a step that go into `samples.jsonl`."""
    priority: Annotated[int, Field(ge=1, le=100)] = 10
    """The run's weight at a shared reward service, and its priority in other services' queues."""
    log_to: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Trackers that also get the metrics. Each needs Quartet's extra of the same name."""
