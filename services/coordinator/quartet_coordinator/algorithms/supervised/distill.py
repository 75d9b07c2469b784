"""Knowledge distillation on a data set."""

from dataclasses import replace

import numpy as np

from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.objective import ExampleBatch, LossInputs
from quartet_coordinator.algorithms.supervised import sft


def build_loss(batch: ExampleBatch) -> LossInputs:
    """The loss is (1 - k) NLL + k times the cross-entropy from the teacher."""
    plain = sft.build_loss(batch)
    found = [example.teacher for example in batch.examples if example.teacher]
    ids, logprobs = map(np.concatenate, zip(*found, strict=True))
    return LossInputs(
        replace(plain.batch, teacher_ids=ids, teacher_logprobs=logprobs),
        pb.StepSpec(supervised=pb.SupervisedLoss(distill_coef=batch.train.distill_coef)),
        plain.units,
    )


DISTILL = Algorithm(
    "distill",
    None,
    sft.DEFAULTS,
    has_teacher=True,
    objective=replace(
        sft.OBJECTIVE, build_loss=build_loss, settings=("distill_coef", "distill_top_k")
    ),
)
