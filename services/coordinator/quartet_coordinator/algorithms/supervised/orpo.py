"""ORPO (arXiv 2403.07691): SFT on the chosen response, plus its odds against the rejected."""

from functools import partial

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, Objective
from quartet_coordinator.algorithms.supervised import dpo
from quartet_coordinator.data import readers


def metrics(batch: ExampleBatch, logprobs: Floats) -> dict[str, np.ndarray]:
    """Ranks each pair by beta times its responses' mean log-probabilities."""
    counted = dpo.in_response(batch)
    counted = np.ones(len(logprobs)) if counted is None else counted
    means = batch.sums(logprobs[:, 0] * counted) / batch.sums(counted)
    return dpo.ranking_metrics(batch.train.beta * means)


ORPO = Algorithm(
    "orpo",
    None,
    {"train": {"nll_coef": 1.0, "learning_rate": 5e-6}},
    objective=Objective(
        readers.preferences,
        partial(dpo.build_loss, kind=pb.PREFERENCE_ORPO),
        metrics,
        ("beta", "nll_coef"),
    ),
)
