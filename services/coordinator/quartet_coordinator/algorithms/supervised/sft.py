"""Supervised fine-tuning, and pre-training on plain text."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, LossInputs, Objective
from quartet_coordinator.data import readers


def build_loss(batch: ExampleBatch) -> LossInputs:
    """The loss is the negative log-likelihood of the targets."""
    by_token = batch.train.average == "token"
    return LossInputs(
        batch.to_batch(weights=batch.averaging(batch.lengths)),
        pb.StepSpec(supervised=pb.SupervisedLoss()),
        units=int(batch.lengths.sum()) if by_token else len(batch.lengths),
    )


def metrics(batch: ExampleBatch, logprobs: Floats) -> dict[str, np.ndarray]:
    return {"nll": -logprobs[:, 0]}


OBJECTIVE = Objective(readers.demonstrations, build_loss, metrics)
DEFAULTS = {"train": {"learning_rate": 1e-5}}
SFT = Algorithm("sft", None, DEFAULTS, objective=OBJECTIVE)
