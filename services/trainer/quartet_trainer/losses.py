"""Losses per token. The trainer multiplies them by their sequence's weight and adds them up."""

import math
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from quartet.batch import Batch, Offsets
from quartet.errors import InputError
from quartet.v1 import trainer_pb2

# Bounds the argument of exp(), so that one freak token cannot overflow the gradient.
_LOG_RATIO_LIMIT = 20.0


@dataclass(frozen=True)
class Targets:
    """A batch's columns at some of its targets: float32[targets] each."""

    weights: Tensor
    advantages: Tensor | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    returns: Tensor | None = None
    old_values: Tensor | None = None

    @classmethod
    def select(cls, batch: Batch, index: Offsets, device: torch.device) -> Self:
        sequences = np.searchsorted(batch.target_offsets, index, side="right") - 1
        names = {field.name for field in fields(cls)}
        return cls(
            **{
                name: torch.as_tensor(
                    array[sequences if name == "weights" else index], device=device
                )
                for name, array in batch.columns().items()
                if name in names
            }
        )

    def __getitem__(self, chunk: slice) -> Self:
        return type(self)(**{k: v[chunk] for k, v in vars(self).items() if v is not None})


def _bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT).exp()


def policy_loss(logprobs: Tensor, targets: Targets, spec: trainer_pb2.PolicyLoss) -> Tensor:
    """-min(r A, clip(r, 1 - e, 1 + e) A) + b (q - log q - 1), with r = p / p_old and q = p_ref / p.

    The clipped objective is PPO's (arXiv 1707.06347) and the KL term GRPO's (arXiv 2402.03300).
    """
    assert targets.advantages is not None
    old = logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs
    ratio = _bounded_exp(logprobs - old)
    clipped = ratio.clamp(1 - spec.clip, 1 + spec.clip)
    loss = -torch.minimum(ratio * targets.advantages, clipped * targets.advantages)
    if spec.kl_coef:
        assert targets.reference_logprobs is not None
        log_ratio = targets.reference_logprobs - logprobs
        loss = loss + spec.kl_coef * (_bounded_exp(log_ratio) - log_ratio - 1)
    return loss


def value_loss(values: Tensor, targets: Targets, spec: trainer_pb2.ValueLoss) -> Tensor:
    """max((V - R)^2, (V_old + clip(V - V_old, -e, e) - R)^2) / 2."""
    assert targets.returns is not None and targets.old_values is not None
    clipped = targets.old_values + (values - targets.old_values).clamp(-spec.clip, spec.clip)
    return torch.maximum((values - targets.returns) ** 2, (clipped - targets.returns) ** 2) / 2


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise InputError("the temperature must be above 0")


def check_step(spec: trainer_pb2.StepSpec, batch: Batch, head: trainer_pb2.Head.ValueType) -> None:
    settings = [spec.learning_rate, spec.policy.clip, spec.policy.kl_coef, spec.value.clip]
    if not all(0 <= setting < math.inf for setting in settings):
        raise InputError(
            "the learning rate and the loss's settings must be finite and not negative"
        )
    if head == trainer_pb2.HEAD_POLICY and spec.HasField("policy"):
        check_temperature(spec.policy.temperature)
        needed = {"weights", "advantages", *["reference_logprobs"] * bool(spec.policy.kl_coef)}
    elif head == trainer_pb2.HEAD_VALUE and spec.HasField("value"):
        needed = {"weights", "returns", "old_values"}
    else:
        raise InputError(f"the step has no loss for {trainer_pb2.Head.Name(head)}")
    if missing := needed - batch.columns().keys():
        raise InputError(f"the loss needs the batch's {', '.join(sorted(missing))}")
