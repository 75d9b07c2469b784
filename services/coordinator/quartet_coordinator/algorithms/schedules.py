"""What changes in the course of a run: the learning rate and the KL coefficient."""

import math

from quartet_coordinator.settings.steps import TrainConfig


def lr_multiplier(train: TrainConfig, step: int, steps: int) -> float:
    """Returns the factor on the learning rate at `step`, which counts from 1 to `steps`."""
    warmup = max(train.warmup_steps, math.ceil(train.warmup_share * steps))
    if step <= warmup:
        return step / warmup
    if train.schedule == "constant":
        return 1.0
    done = (step - warmup - 1) / max(1, steps - warmup - 1)
    left = 1 - done if train.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return train.final_rate_share + (1 - train.final_rate_share) * left


def adapted_kl_coef(train: TrainConfig, coef: float, kl: float, rollouts: int) -> float:
    """This is a proportional controller (arXiv 1909.08593), whose steps are at most a fifth."""
    if train.kl_target is None or not math.isfinite(kl):
        return coef
    error = min(max(kl / train.kl_target - 1, -0.2), 0.2)
    return coef * (1 + error * min(1, rollouts / train.kl_horizon))
