"""Knowledge distillation on a data set."""

from dataclasses import replace

import numpy as np

from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms import sft
from quartet_coordinator.algorithms.base import Algorithm
from quartet_coordinator.algorithms.method import Exercise, Lesson


def pose(lesson: Lesson) -> Exercise:
    """(1 - k) NLL + k times the cross-entropy from the teacher."""
    plain = sft.pose(lesson)
    found = [example.teacher for example in lesson.examples if example.teacher]
    ids, logprobs = map(np.concatenate, zip(*found, strict=True))
    return Exercise(
        replace(plain.batch, teacher_ids=ids, teacher_logprobs=logprobs),
        pb.StepSpec(supervised=pb.SupervisedLoss(distill_coef=lesson.config.train.distill_coef)),
        plain.units,
    )


DISTILL = Algorithm(
    "distill",
    None,
    sft.DEFAULTS,
    has_teacher=True,
    method=replace(sft.METHOD, pose=pose, settings=("distill_coef", "distill_top_k")),
)
