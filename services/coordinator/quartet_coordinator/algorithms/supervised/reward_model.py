"""A reward model from pairs (arXiv 2009.01325), with margins and any number of heads."""

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, LossInputs, Objective
from quartet_coordinator.algorithms.supervised.dpo import ranking_metrics
from quartet_coordinator.data import readers


def _heads(batch: ExampleBatch) -> np.ndarray:
    return np.array([batch.heads.index(example.head) for example in batch.examples])


def build_loss(batch: ExampleBatch) -> LossInputs:
    """The loss is the mean of -log sigmoid(R_chosen - R_rejected - margin)."""
    pairs = len(batch.examples)
    inputs = batch.to_batch(
        weights=np.full(2 * pairs, 1 / pairs),
        baselines=[margin for example in batch.examples for margin in (example.margin, 0.0)],
        classes=_heads(batch).repeat(2),
    )
    return LossInputs(inputs, pb.StepSpec(ranking=pb.RankingLoss()), pairs)


def metrics(batch: ExampleBatch, outputs: Floats) -> dict[str, np.ndarray]:
    heads = _heads(batch)
    found = ranking_metrics(outputs[batch.lengths.cumsum() - 1, heads.repeat(2)])
    for index, name in enumerate(batch.heads if len(batch.heads) > 1 else ()):
        found[f"accuracy/{name}"] = found["accuracy"][heads == index]
    return found


REWARD_MODEL = Algorithm(
    "reward-model",
    None,
    {"train": {"learning_rate": 1e-5}},
    objective=Objective(
        readers.comparisons,
        build_loss,
        metrics,
        settings=("margin",),
        head=pb.HEAD_REWARD,
        averages=False,
    ),
)
