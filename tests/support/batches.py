"""Training batches, with the loss that they should have."""

from dataclasses import replace

import numpy as np
import torch

from quartet.batch import Batch
from tests.support import oracle


def training_batch(pairs, seed=0, **columns):
    batch = Batch.of(pairs)
    random = np.random.default_rng(seed)
    weights = random.uniform(0.5, 1.5, len(pairs)) / batch.targets
    defaults = {"weights": weights, "advantages": random.normal(size=batch.targets)}
    return replace(
        batch, **{k: np.asarray(v, np.float32) for k, v in {**defaults, **columns}.items()}
    )


def token_weights(batch):
    return torch.tensor(np.repeat(batch.weights, np.diff(batch.target_offsets)))


def backward_policy_gradient(model, pairs, batch, temperature=1.0):
    """On policy, the clipped objective's gradient is that of -A log p."""
    logprobs = oracle.logprobs(model, pairs, temperature)
    (-(token_weights(batch) * torch.tensor(batch.advantages) * logprobs).sum()).backward()
