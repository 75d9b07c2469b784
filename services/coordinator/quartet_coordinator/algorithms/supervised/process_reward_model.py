"""A process reward model: whether each step of a solution is good."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, LossInputs, Objective
from quartet_coordinator.data import readers


def _labels(batch: ExampleBatch) -> np.ndarray:
    return np.concatenate([example.labels for example in batch.examples])


def build_loss(batch: ExampleBatch) -> LossInputs:
    """The loss is the mean cross-entropy of the steps."""
    labels = _labels(batch)
    inputs = batch.to_batch(weights=batch.averaging(batch.lengths), labels=labels)
    return LossInputs(inputs, pb.StepSpec(steps=pb.StepLoss()), len(labels))


def metrics(batch: ExampleBatch, logits: Floats) -> dict[str, np.ndarray]:
    """Most steps are good, so each kind also has an accuracy of its own."""
    good = _labels(batch) >= 0.5
    right = (logits[:, 1] > logits[:, 0]) == good
    return {"accuracy": right, "accuracy/good": right[good], "accuracy/bad": right[~good]}


PROCESS_REWARD_MODEL = Algorithm(
    "process-reward-model",
    None,
    {"train": {"learning_rate": 1e-5}},
    objective=Objective(readers.solutions, build_loss, metrics, head=pb.HEAD_STEPS),
)
