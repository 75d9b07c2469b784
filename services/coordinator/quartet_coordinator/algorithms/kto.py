"""KTO (arXiv 2402.01306): single responses, each desirable or not."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.method import Exercise, Lesson, Method
from quartet_coordinator.data import readers


def _desirable(lesson: Lesson) -> np.ndarray:
    return np.array([example.labels[0] for example in lesson.examples], bool)


def pose(lesson: Lesson) -> Exercise:
    train, desirable = lesson.config.train, _desirable(lesson)
    weights = np.where(desirable, train.desirable_weight, train.undesirable_weight) / len(desirable)
    return Exercise(
        lesson.batch(weights=weights, baselines=lesson.reference, classes=desirable),
        pb.StepSpec(kto=pb.KtoLoss(beta=train.beta, kl=max(0, lesson.kl))),
        len(desirable),
    )


def figures(lesson: Lesson, logprobs: Floats) -> dict[str, np.ndarray]:
    """The implicit rewards of each kind, and the reference point."""
    rewards = lesson.config.train.beta * (lesson.sums(logprobs[:, 0]) - lesson.reference)
    desirable = _desirable(lesson)
    return {
        "chosen": rewards[desirable],
        "rejected": rewards[~desirable],
        "kl": np.full(len(rewards), max(0, lesson.kl)),
    }


KTO = Algorithm(
    "kto",
    None,
    {},
    method=Method(
        readers.verdicts,
        pose,
        figures,
        settings=("beta", "desirable_weight", "undesirable_weight"),
        averages=False,
        needs_reference=True,
        mismatches=True,
    ),
)
