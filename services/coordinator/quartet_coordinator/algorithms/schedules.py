"""What changes in the course of a run: the learning rate and the KL coefficient."""

import math

from quartet.kl import kl_estimate as kl_estimate
from quartet_coordinator.settings.steps import TrainConfig


def lr_multiplier(train: TrainConfig, step: int, steps: int) -> float:
    """The share of the learning rate at `step`, from 1 to `steps`."""
    warmup = max(train.warmup_steps, math.ceil(train.warmup_share * steps))
    if step <= warmup:
        return step / warmup
    if train.schedule == "constant":
        return 1.0
    done = (step - warmup - 1) / max(1, steps - warmup - 1)
    left = 1 - done if train.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.final_rate_share + (1 - train.final_rate_share) * left


def adapted_kl_coef(train: TrainConfig, coef: float, kl: float, episodes: int) -> float:
    """A proportional controller (arXiv 1909.08593), whose steps are at most a fifth."""
    if train.kl_target is None or not math.isfinite(kl):
        return coef
    error = min(max(kl / train.kl_target - 1, -0.2), 0.2)
    return coef * (1 + error * min(1, episodes / train.kl_horizon))


def kl_estimator(train: TrainConfig) -> str:
    usual = "k3" if train.kl_in == "loss" else "k1"
    return usual if train.kl_estimator == "auto" else train.kl_estimator
