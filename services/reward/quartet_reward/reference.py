"""The frozen reference model."""

import numpy as np
import torch

from quartet.batch import Batch, Floats
from quartet.models.decoder import default_token_budget
from quartet.models.device import local_device
from quartet.models.packing import target_index
from quartet.models.policy import Policy
from quartet.v1 import types_pb2


class Reference:
    def __init__(self, spec: types_pb2.ModelSpec) -> None:
        self._device = local_device()
        self._policy = Policy.load(spec, self._device).freeze()

    @torch.no_grad()
    def logprobs(self, batch: Batch, temperature: float) -> Floats:
        decoder = self._policy.decoder
        decoder.check(batch)
        result = np.empty(batch.targets, np.float32)
        (micro_batches,) = decoder.plan(batch, default_token_budget(self._device))
        for micro in filter(None, micro_batches):
            (logprobs,) = self._policy(batch, micro, temperature)
            result[target_index(batch, micro)] = logprobs.cpu().numpy()
        return result
