"""DPO (arXiv 2305.18290), and what the other methods on pairs of responses share with it."""

from functools import partial

import numpy as np

from quartet.batch import Floats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, LossInputs, Objective
from quartet_coordinator.data import readers


def in_response(batch: ExampleBatch) -> np.ndarray | None:
    """Returns which targets are in a response, [N], if prompts are trained too."""
    masks = [mask for example in batch.examples for mask in example.in_response]
    return np.concatenate(masks) if masks else None


def build_loss(batch: ExampleBatch, kind: pb.Preference.ValueType) -> LossInputs:
    """The loss is the mean of the pairs' terms, plus `nll_coef` times the chosen ones' NLL."""
    train, pairs = batch.train, len(batch.examples)
    weights = np.zeros(2 * pairs, np.float32)
    weights[::2] = train.nll_coef * batch.averaging(batch.lengths[::2])
    baselines = batch.reference if len(batch.reference) else np.zeros(2 * pairs)
    loss = pb.PreferenceLoss(
        kind=kind,
        beta=train.beta,
        label_smoothing=train.label_smoothing,
        per_token=train.per_token,
        pair_weight=1 / pairs,
    )
    inputs = batch.to_batch(weights=weights, baselines=baselines, labels=in_response(batch))
    return LossInputs(inputs, pb.StepSpec(preference=loss), pairs)


def ranking_metrics(scores: np.ndarray) -> dict[str, np.ndarray]:
    """The scores come in pairs, the chosen first. A tie, within rounding, is half right."""
    margins = scores[::2] - scores[1::2]
    return {
        "accuracy": np.where(abs(margins) < 1e-5, 0.5, margins > 0),
        "margin": margins,
        "chosen": scores[::2],
        "rejected": scores[1::2],
    }


def metrics(batch: ExampleBatch, logprobs: Floats) -> dict[str, np.ndarray]:
    """Ranks each pair by the implicit reward, beta (log p - log p_ref)."""
    train = batch.train
    ratios = batch.sums(logprobs[:, 0]) - batch.reference
    return ranking_metrics(train.beta * ratios / (batch.lengths if train.per_token else 1))


OBJECTIVE = Objective(
    readers.preferences,
    partial(build_loss, kind=pb.PREFERENCE_UNSPECIFIED),
    metrics,
    settings=("beta", "label_smoothing", "nll_coef", "per_token"),
    needs_reference=True,
)
DEFAULTS = {"train": {"average": "sequence"}}
DPO = Algorithm("dpo", None, DEFAULTS, objective=OBJECTIVE)
