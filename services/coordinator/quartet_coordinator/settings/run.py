"""The settings for a run's folder, store, parent, seed and trackers."""

from typing import Annotated, Literal

from pydantic import Field

from quartet_coordinator.settings.section import Section, Text


class RunConfig(Section):
    dir: Text
    """The run folder. By default `runs/` and the config file's name, under the current folder."""
    store: Text | None = None
    """[An object store](object-store.md), such as `s3://bucket/runs/mine`, that gets the
    checkpoints and the result. The run resumes from there on any machine.
    """
    branch_from: Text | None = None
    """Begin as [a branch](run-folder.md#branches) of another run: `RUN` or `RUN@STEP`."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The seed for the order of the prompts and for all sampling."""
    logged_samples: Annotated[int, Field(ge=0)] = 1024
    """The most episodes of a step that go into `samples.jsonl`."""
    priority: Annotated[int, Field(ge=1, le=100)] = 10
    """The run's weight at a shared reward service, and its priority in other services' queues."""
    log_to: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Trackers that also get the metrics. Each needs Quartet's extra of the same name."""
