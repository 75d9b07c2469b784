"""A process reward model: whether each step of a solution is good."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.method import Exercise, Lesson, Method, averaging
from quartet_coordinator.data import readers


def _labels(lesson: Lesson) -> np.ndarray:
    return np.concatenate([example.labels for example in lesson.examples])


def pose(lesson: Lesson) -> Exercise:
    """The mean cross-entropy of the steps."""
    labels = _labels(lesson)
    batch = lesson.batch(weights=averaging(lesson.lengths, lesson.config), labels=labels)
    return Exercise(batch, pb.StepSpec(steps=pb.StepLoss()), len(labels))


def figures(lesson: Lesson, logits: Floats) -> dict[str, np.ndarray]:
    """Most steps are good, so each kind also has an accuracy of its own."""
    good = _labels(lesson) >= 0.5
    right = (logits[:, 1] > logits[:, 0]) == good
    return {"accuracy": right, "accuracy/good": right[good], "accuracy/bad": right[~good]}


PROCESS_REWARD_MODEL = Algorithm(
    "process-reward-model",
    None,
    {"train": {"learning_rate": 1e-5}},
    method=Method(readers.solutions, pose, figures, head=pb.HEAD_STEPS),
)
