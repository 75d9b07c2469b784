"""Supervised fine-tuning, and pre-training on plain text."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.method import Exercise, Lesson, Method, averaging
from quartet_coordinator.data import readers


def pose(lesson: Lesson) -> Exercise:
    """The negative log-likelihood of the targets."""
    by_token = lesson.config.train.average == "token"
    return Exercise(
        lesson.batch(weights=averaging(lesson.lengths, lesson.config)),
        pb.StepSpec(supervised=pb.SupervisedLoss()),
        units=int(lesson.lengths.sum()) if by_token else len(lesson.lengths),
    )


def figures(lesson: Lesson, logprobs: Floats) -> dict[str, np.ndarray]:
    return {"nll": -logprobs[:, 0]}


METHOD = Method(readers.demonstrations, pose, figures)
DEFAULTS = {"train": {"learning_rate": 1e-5}}
SFT = Algorithm("sft", None, DEFAULTS, method=METHOD)
