"""A reward model from pairs (arXiv 2009.01325), with margins and any number of heads."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.dpo import ranking_figures
from quartet_coordinator.algorithms.method import Exercise, Lesson, Method
from quartet_coordinator.data import readers


def _heads(lesson: Lesson) -> np.ndarray:
    return np.array([lesson.heads.index(example.head) for example in lesson.examples])


def pose(lesson: Lesson) -> Exercise:
    """The mean of -log sigmoid(R_chosen - R_rejected - margin)."""
    pairs = len(lesson.examples)
    batch = lesson.batch(
        weights=np.full(2 * pairs, 1 / pairs),
        baselines=[margin for example in lesson.examples for margin in (example.margin, 0.0)],
        classes=_heads(lesson).repeat(2),
    )
    return Exercise(batch, pb.StepSpec(ranking=pb.RankingLoss()), pairs)


def figures(lesson: Lesson, outputs: Floats) -> dict[str, np.ndarray]:
    heads = _heads(lesson)
    found = ranking_figures(outputs[lesson.lengths.cumsum() - 1, heads.repeat(2)])
    for index, name in enumerate(lesson.heads if len(lesson.heads) > 1 else ()):
        found[f"accuracy/{name}"] = found["accuracy"][heads == index]
    return found


REWARD_MODEL = Algorithm(
    "reward-model",
    None,
    {"train": {"learning_rate": 1e-5}},
    method=Method(
        readers.comparisons,
        pose,
        figures,
        settings=("margin",),
        head=pb.HEAD_REWARD,
        averages=False,
    ),
)
