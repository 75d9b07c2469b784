"""The losses of reinforcement learning, per token."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from quartet.errors import QuartetError
from quartet.functions import FunctionFile
from quartet.kl import LOG_RATIO_LIMIT, kl_estimate
from quartet.models.head import TokenStats
from quartet.v1 import trainer_pb2
from quartet_trainer.losses.targets import Targets

_ESTIMATORS = {trainer_pb2.KL_ESTIMATOR_K1: "k1", trainer_pb2.KL_ESTIMATOR_K2: "k2"}

# It maps log-probabilities and targets, whose `old_logprobs` are filled in, to each token's loss.
Objective = Callable[[Tensor, Targets], Tensor]


def _bounded_exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def clipped_objective(logprobs: Tensor, targets: Targets, spec: trainer_pb2.PolicyLoss) -> Tensor:
    """Returns -min(r A, clip(r, 1 - low, 1 + high) A), with r = p / p_old (arXiv 1707.06347).

    r may be a sequence's geometric mean (GSPO, arXiv 2507.18071). A dual clip c keeps the objective
    of a negative advantage above c A (arXiv 1912.09729).
    """
    advantages = targets.advantages
    assert advantages is not None and targets.old_logprobs is not None
    log_ratio = logprobs - targets.old_logprobs
    ratio = _bounded_exp(targets.sequence_mean(log_ratio) if spec.sequence_ratio else log_ratio)
    clipped = ratio.clamp(1 - spec.clip_low, 1 + spec.clip_high)
    gain = torch.minimum(ratio * advantages, clipped * advantages)
    if spec.dual_clip:
        gain = torch.where(advantages < 0, torch.maximum(gain, spec.dual_clip * advantages), gain)
    return -gain


def correction(targets: Targets, spec: trainer_pb2.PolicyLoss) -> Tensor:
    """Returns w = p_old / p_sampler, truncated, or masked by token or by sequence."""
    assert targets.old_logprobs is not None and targets.sampler_logprobs is not None
    log_weights = targets.old_logprobs - targets.sampler_logprobs
    weights = tested = _bounded_exp(log_weights)
    if spec.correction == trainer_pb2.CORRECTION_TRUNCATE:
        return weights.clamp(spec.correction_low, spec.correction_high)
    if spec.correction == trainer_pb2.CORRECTION_MASK_SEQUENCES:
        tested = targets.sequence_mean(log_weights).exp()
    return weights * ((spec.correction_low <= tested) & (tested <= spec.correction_high))


def policy_loss(
    stats: TokenStats,
    targets: Targets,
    spec: trainer_pb2.PolicyLoss,
    objective: Objective | None = None,
) -> Tensor:
    """Returns w objective + kl_coef KL - entropy_coef H."""
    if targets.old_logprobs is None:
        targets = replace(targets, old_logprobs=stats.logprobs.detach())
    if objective:
        loss = objective(stats.logprobs, targets)
    else:
        loss = clipped_objective(stats.logprobs, targets, spec)
    if spec.correction:
        loss = loss * correction(targets, spec)
    if spec.kl_coef:
        assert targets.reference_logprobs is not None
        log_ratio = stats.full_logprobs - targets.reference_logprobs
        estimator = _ESTIMATORS.get(spec.kl_estimator, "k3")
        loss = loss + spec.kl_coef * kl_estimate(log_ratio, estimator)
    return loss - spec.entropy_coef * stats.entropy if spec.entropy_coef else loss


def is_tokenwise(spec: trainer_pb2.PolicyLoss) -> bool:
    by_sequence = spec.sequence_ratio or spec.correction == trainer_pb2.CORRECTION_MASK_SEQUENCES
    return not (by_sequence or spec.HasField("function"))


def custom_objective(file: FunctionFile) -> Objective:
    function = file.load()

    def objective(logprobs: Tensor, targets: Targets) -> Tensor:
        try:
            loss = function(logprobs, targets)
        except Exception as error:
            raise QuartetError(f"the loss {file.name} raised {file.describe(error)}") from error
        if not (isinstance(loss, Tensor) and loss.shape == logprobs.shape and loss.requires_grad):
            raise QuartetError(f"the loss {file.name} must give a differentiable value per token")
        return loss

    return objective


def value_loss(values: Tensor, targets: Targets, spec: trainer_pb2.ValueLoss) -> Tensor:
    """Returns max((V - R)^2, (V_old + clip(V - V_old, -e, e) - R)^2) / 2."""
    assert targets.returns is not None and targets.old_values is not None
    clipped = targets.old_values + (values - targets.old_values).clamp(-spec.clip, spec.clip)
    return torch.maximum((values - targets.returns) ** 2, (clipped - targets.returns) ** 2) / 2
