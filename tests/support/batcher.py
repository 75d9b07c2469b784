"""Driving the torch engine's batcher without a socket."""

import numpy as np
import torch

from quartet.models.policy import Policy
from quartet.v1.types_pb2 import ModelSpec
from quartet_rollout.engine import Group, Sampling
from quartet_rollout.torch_engine.sequences import SequenceGroup
from tests.support import oracle

SAMPLING = Sampling(0.8, frozenset(range(100, 115)))


def load(folder, device="cpu"):
    spec = ModelSpec(name=folder, precision="PRECISION_FLOAT32")
    return Policy.load(spec, torch.device(device)).freeze()


def groups(*shapes, max_new_tokens=25):
    random = np.random.default_rng(0)
    return [
        Group(
            random.integers(200, size=length, dtype=np.int32),
            random.integers(1 << 62, size=count).tolist(),
            max_new_tokens,
        )
        for length, count in shapes
    ]


def add(batcher, work, sampling=SAMPLING):
    for position, group in enumerate(work):
        batcher.add(SequenceGroup.split(0, position, group, sampling))


def finish(batcher, work, sampling=SAMPLING, after_step=lambda: None):
    """The responses, in the order of their groups and seeds."""
    add(batcher, work, sampling)
    responses = []
    while batcher.busy:
        responses += [response for _, response in batcher.step()]
        after_step()
    assert len(responses) == sum(len(group.seeds) for group in work)
    return sorted(responses, key=lambda response: (response.group, response.index))


def assert_true_to(plain, work, responses):
    expected = oracle.logprobs(plain, [(work[r.group].prompt, r.token_ids) for r in responses], 0.8)
    logprobs = np.concatenate([response.logprobs for response in responses])
    np.testing.assert_allclose(logprobs, expected.detach(), atol=3e-4)
