"""KTO (arXiv 2402.01306): single responses, each desirable or not."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, LossInputs, Objective
from quartet_coordinator.data import readers


def _desirable(batch: ExampleBatch) -> np.ndarray:
    return np.array([example.labels[0] for example in batch.examples], bool)


def build_loss(batch: ExampleBatch) -> LossInputs:
    train, desirable = batch.train, _desirable(batch)
    weights = np.where(desirable, train.desirable_weight, train.undesirable_weight) / len(desirable)
    return LossInputs(
        batch.to_batch(weights=weights, baselines=batch.reference, classes=desirable),
        pb.StepSpec(kto=pb.KtoLoss(beta=train.beta, kl=max(0, batch.kl))),
        len(desirable),
    )


def metrics(batch: ExampleBatch, logprobs: Floats) -> dict[str, np.ndarray]:
    """Returns the implicit rewards of each kind, and the reference point."""
    rewards = batch.train.beta * (batch.sums(logprobs[:, 0]) - batch.reference)
    desirable = _desirable(batch)
    return {
        "chosen": rewards[desirable],
        "rejected": rewards[~desirable],
        "kl": np.full(len(rewards), max(0, batch.kl)),
    }


KTO = Algorithm(
    "kto",
    None,
    {},
    objective=Objective(
        readers.verdicts,
        build_loss,
        metrics,
        settings=("beta", "desirable_weight", "undesirable_weight"),
        averages=False,
        needs_reference=True,
        mismatches=True,
    ),
)
