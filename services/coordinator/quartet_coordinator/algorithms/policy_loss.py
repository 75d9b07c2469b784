"""The settings of the policy-gradient loss, as the trainer takes them."""

from quartet.functions import FunctionFile
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.settings.steps import TrainConfig

_ESTIMATORS = {
    "k1": pb.KL_ESTIMATOR_K1,
    "k2": pb.KL_ESTIMATOR_K2,
    "k3": pb.KL_ESTIMATOR_UNSPECIFIED,
}
_CORRECTIONS = {
    "none": pb.CORRECTION_UNSPECIFIED,
    "truncate": pb.CORRECTION_TRUNCATE,
    "mask-tokens": pb.CORRECTION_MASK_TOKENS,
    "mask-sequences": pb.CORRECTION_MASK_SEQUENCES,
}


def kl_estimator(train: TrainConfig) -> str:
    usual = "k3" if train.kl_in == "loss" else "k1"
    return usual if train.kl_estimator == "auto" else train.kl_estimator


def policy_loss(train: TrainConfig, temperature: float) -> pb.PolicyLoss:
    """The caller sets the KL coefficient, which may change from step to step."""
    usual_low = 0 if train.correction == "truncate" else 0.5
    return pb.PolicyLoss(
        temperature=temperature,
        clip_low=train.clip,
        clip_high=train.clip if train.clip_high == "auto" else train.clip_high,
        dual_clip=train.dual_clip or 0,
        sequence_ratio=train.ratio == "sequence",
        kl_estimator=_ESTIMATORS[kl_estimator(train)],
        entropy_coef=train.entropy_coef,
        correction=_CORRECTIONS[train.correction],
        correction_low=usual_low if train.correction_low == "auto" else train.correction_low,
        correction_high=train.correction_high,
        function=FunctionFile.read(train.loss).message if train.loss else None,
    )
