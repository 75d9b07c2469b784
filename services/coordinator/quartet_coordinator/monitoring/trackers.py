"""Metrics for TensorBoard, W&B and MLflow. No text of a prompt or a response goes there."""

import shutil
from collections.abc import Iterable
from typing import Any, Protocol

from quartet.errors import QuartetError, summary
from quartet.url_secrets import without_secrets
from quartet_coordinator.monitoring.mlflow_tracker import MLflow
from quartet_coordinator.monitoring.rows import Row
from quartet_coordinator.storage.folder import RunFolder


class Tracker(Protocol):
    def rewind(self, rows: Iterable[Row]) -> None:
        """Replaces the history with these rows, when the run starts or goes back."""

    def add(self, row: Row) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: RunFolder) -> None:
        from tensorboard.summary import Writer

        self._folder, self._open = folder.path / "tensorboard", Writer
        self._writer = Writer(str(self._folder))

    def rewind(self, rows: Iterable[Row]) -> None:
        self._writer.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._writer = self._open(str(self._folder))
        for row in rows:
            self._write(row)

    def _write(self, row: Row) -> None:
        for name, value in row.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, row["step"])

    def add(self, row: Row) -> None:
        self._write(row)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """The WANDB_ environment variables choose the project, the account and the mode."""

    def __init__(self, folder: RunFolder, hyperparameters: dict[str, Any]) -> None:
        import wandb

        try:
            self._run = wandb.init(
                id=folder.public_id,
                name=folder.path.name,
                dir=folder.path,
                config=without_secrets(hyperparameters),
                resume="allow",
                # The terminal shows transcripts.
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise QuartetError(f"cannot log to Weights & Biases: {summary(error)}") from error
        self._run.define_metric("*", step_metric="step")

    def rewind(self, rows: Iterable[Row]) -> None:
        """Does nothing: this history cannot be cut, so a repeated step has two points."""

    def add(self, row: Row) -> None:
        self._run.log({name: value for name, value in row.items() if value is not None})

    def close(self) -> None:
        self._run.finish()


def open_tracker(name: str, folder: RunFolder, hyperparameters: dict[str, Any]) -> Tracker:
    if name == "mlflow":
        return MLflow(folder, hyperparameters)
    return WeightsAndBiases(folder, hyperparameters) if name == "wandb" else TensorBoard(folder)
