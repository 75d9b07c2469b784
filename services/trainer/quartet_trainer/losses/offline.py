"""The losses of learning from a data set. Each is weighted and summed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from quartet.models.head import TokenStats
from quartet.v1 import trainer_pb2 as pb
from quartet_trainer.losses.targets import Targets

# float32 cannot tell a probability nearer to 1 than this from 1.
_MIN_REMAINDER = 1e-6


def _pair_differences(per_sequence: Tensor) -> Tensor:
    return per_sequence[::2] - per_sequence[1::2]


def supervised_loss(stats: TokenStats, targets: Targets, spec: pb.SupervisedLoss) -> Tensor:
    """Returns (1 - c) NLL + c CE(teacher, student). Tokens outside the top k form one class."""
    loss = -stats.logprobs
    if spec.distill_coef:
        assert targets.teacher_logprobs is not None
        teacher = targets.teacher_logprobs.exp()
        remainder = (1 - stats.watched.exp().sum(1)).clamp(min=_MIN_REMAINDER).log()
        entropy = -(teacher * stats.watched).sum(1) - (1 - teacher.sum(1)).clamp(min=0) * remainder
        loss = torch.lerp(loss, entropy, spec.distill_coef)
    return loss @ targets.weights


def preference_loss(stats: TokenStats, targets: Targets, spec: pb.PreferenceLoss) -> Tensor:
    """Returns one of these, where h is the chosen's (log p - log p_ref) less the rejected's:

    DPO (arXiv 2305.18290)   -(1 - e) log sigmoid(beta h) - e log sigmoid(-beta h)
    IPO (arXiv 2310.12036)   (h - 1 / (2 beta))^2
    ORPO (arXiv 2403.07691)  -beta log sigmoid(h), with log(q / (1 - q)) for log p - log p_ref,
                             where q is the geometric mean of the tokens' probabilities
    """
    counted = torch.ones_like(stats.logprobs) if targets.labels is None else targets.labels
    scores = targets.sequence_sums(stats.logprobs * counted) - targets.at_ends(targets.baselines)
    if spec.per_token or spec.kind == pb.PREFERENCE_ORPO:
        scores = scores / targets.sequence_sums(counted)
    if spec.kind == pb.PREFERENCE_ORPO:
        odds = scores - (-scores.expm1()).clamp(min=_MIN_REMAINDER).log()
        terms = -spec.beta * F.logsigmoid(_pair_differences(odds))
    elif spec.kind == pb.PREFERENCE_IPO:
        terms = (_pair_differences(scores) - 1 / (2 * spec.beta)).square()
    else:
        logits = spec.beta * _pair_differences(scores)
        terms = -torch.lerp(F.logsigmoid(logits), F.logsigmoid(-logits), spec.label_smoothing)
    return spec.pair_weight * terms.sum() - stats.logprobs @ targets.weights


def kto_loss(stats: TokenStats, targets: Targets, spec: pb.KtoLoss) -> Tensor:
    """Returns 1 - sigmoid(s beta (log p/p_ref - z)), with s = 1 if desirable (arXiv 2402.01306)."""
    ratios = targets.sequence_sums(stats.logprobs) - targets.at_ends(targets.baselines)
    signs = 2 * targets.at_ends(targets.classes) - 1
    return (-signs * spec.beta * (ratios - spec.kl)).sigmoid() @ targets.at_ends(targets.weights)


def ranking_loss(values: Tensor, targets: Targets) -> Tensor:
    """Returns -log sigmoid(R_chosen - R_rejected - margin), from the output that a pair names."""
    heads = targets.at_ends(targets.classes).long()[:, None]
    scores = targets.at_ends(values).gather(1, heads)[:, 0] - targets.at_ends(targets.baselines)
    return -F.logsigmoid(_pair_differences(scores)) @ targets.at_ends(targets.weights)[::2]


def step_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Returns the cross-entropy against each label, the probability that the step is good."""
    assert targets.labels is not None
    odds = logits[:, 1] - logits[:, 0]
    return F.binary_cross_entropy_with_logits(
        odds, targets.labels, targets.weights, reduction="sum"
    )
