"""The loss that a step's spec names, and what each loss needs of the model and the batch."""

import math
from dataclasses import dataclass

from torch import Tensor

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.functions import Registry
from quartet.models.head import HeadLoss, TokenStats
from quartet.rpc.streams import check_temperature
from quartet.v1 import trainer_pb2 as pb
from quartet_trainer.losses import offline, reinforcement
from quartet_trainer.losses.targets import Targets
from quartet_trainer.scalar_head import ScalarHeadLoss

_MAX_OUTPUT_BYTES = 128 << 20


@dataclass(frozen=True)
class Requirements:
    head: pb.Head.ValueType
    columns: tuple[str, ...] = ()  # besides the weights
    pairs: bool = False


REQUIREMENTS = {
    "policy": Requirements(pb.HEAD_POLICY, ("advantages",)),
    "value": Requirements(pb.HEAD_VALUE, ("returns", "old_values")),
    "supervised": Requirements(pb.HEAD_POLICY),
    "preference": Requirements(pb.HEAD_POLICY, ("baselines",), pairs=True),
    "kto": Requirements(pb.HEAD_POLICY, ("baselines", "classes")),
    "ranking": Requirements(pb.HEAD_REWARD, ("baselines", "classes"), pairs=True),
    "steps": Requirements(pb.HEAD_STEPS, ("labels",)),
}


def responses_together(spec: pb.StepSpec, batch: Batch) -> int:
    """Returns how many responses must share a micro-batch, or 0 if any sequence can be alone."""
    if REQUIREMENTS[str(spec.WhichOneof("loss"))].pairs:
        return 2
    return 0 if batch.responses is None else 1


def make_loss(
    spec: pb.StepSpec, targets: Targets, functions: Registry
) -> HeadLoss | ScalarHeadLoss:
    match spec.WhichOneof("loss"):
        case "value":
            return lambda v: (
                reinforcement.value_loss(v[:, 0], targets, spec.value) @ targets.weights
            )
        case "ranking":
            return lambda values: offline.ranking_loss(values, targets)
        case "steps":
            return lambda logits: offline.step_loss(logits, targets)
        case "supervised":
            return HeadLoss(lambda at, s: offline.supervised_loss(s, targets[at], spec.supervised))
        case "preference":
            return HeadLoss(
                lambda _, s: offline.preference_loss(s, targets, spec.preference), False
            )
        case "kto":
            return HeadLoss(lambda _, stats: offline.kto_loss(stats, targets, spec.kto), False)
    custom = spec.policy.HasField("function")
    objective = reinforcement.custom_objective(functions[spec.policy.function]) if custom else None

    def of(chunk: slice, stats: TokenStats) -> Tensor:
        losses = reinforcement.policy_loss(stats, targets[chunk], spec.policy, objective)
        return losses @ targets.weights[chunk]

    return HeadLoss(of, reinforcement.is_tokenwise(spec.policy))


def check_step(spec: pb.StepSpec, batch: Batch, head: pb.Head.ValueType, outputs: int) -> None:
    kind = spec.WhichOneof("loss")
    if kind is None or REQUIREMENTS[kind].head != head:
        raise InputError(f"the step has no loss for {pb.Head.Name(head)}")
    numbers = [value for _, value in getattr(spec, kind).ListFields() if isinstance(value, float)]
    numbers += [spec.learning_rate, spec.max_logprob_gap]
    if not all(0 <= setting < math.inf for setting in numbers):
        raise InputError(
            "the learning rate and the loss's settings must be finite and not negative"
        )
    if kind == "policy":
        check_temperature(spec.policy.temperature)
    if kind == "preference" and not spec.preference.beta:
        raise InputError("beta must be above 0")
    needed = {"weights", *REQUIREMENTS[kind].columns}
    if spec.policy.kl_coef:
        needed.add("reference_logprobs")
    if spec.policy.correction or spec.max_logprob_gap:
        needed.add("sampler_logprobs")
    if spec.supervised.distill_coef:
        needed.add("teacher_logprobs")
    if missing := needed - batch.columns().keys():
        raise InputError(f"the loss needs the batch's {', '.join(sorted(missing))}")
    if REQUIREMENTS[kind].pairs and not batch.response_numbers[-1] % 2:
        raise InputError("the loss needs responses in pairs")
    if batch.responses is not None and kind not in ("preference", "kto"):
        raise InputError("the loss takes no responses of several sequences")
    classes = range(2 if kind == "kto" else outputs)
    if batch.classes is not None and not set(batch.classes.tolist()) <= set(classes):
        raise InputError(f"the batch's classes must be whole numbers below {len(classes)}")
    if spec.return_outputs and 4 * outputs * batch.targets > _MAX_OUTPUT_BYTES:
        raise InputError("the batch has too many targets for their outputs to be returned")
