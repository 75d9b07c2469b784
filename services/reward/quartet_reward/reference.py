"""A frozen model: the reference, or a teacher."""

import numpy as np
import torch

from quartet.batch import Batch, Floats, Ints
from quartet.errors import InputError
from quartet.models.decoder import default_token_budget
from quartet.models.device import local_device
from quartet.models.packing import MicroBatch, target_index
from quartet.models.policy import Policy
from quartet.pretrained import admit_code
from quartet.v1 import types_pb2
from quartet_reward.frozen import Frozen

_MAX_TOP_K = 1024


class Reference(Frozen):
    def __init__(self, spec: types_pb2.ModelSpec) -> None:
        admit_code(spec.name, spec.trust_remote_code)
        self._device = local_device()
        self._policy = Policy.load(spec, self._device, spread=True).freeze()
        super().__init__(self._policy)

    def _prepare(self, batch: Batch) -> list[MicroBatch]:
        """Checks the batch, wakes the model, and returns the micro-batches."""
        self._policy.decoder.check(batch)
        self.wake()
        (micro_batches,) = self._policy.decoder.plan(batch, default_token_budget(self._device))
        return list(filter(None, micro_batches))

    @torch.no_grad()
    def logprobs(self, batch: Batch, temperature: float) -> Floats:
        micro_batches = self._prepare(batch)
        result = np.empty(batch.targets, np.float32)
        for micro in micro_batches:
            (logprobs,) = self._policy(batch, micro, temperature)
            result[target_index(batch, micro)] = logprobs.cpu().numpy()
        return result

    @torch.no_grad()
    def top_k(self, batch: Batch, count: int, among: int) -> tuple[Floats, Ints]:
        """Returns the log-probabilities and ids of each target's top tokens, each [N x count]."""
        micro_batches, head = self._prepare(batch), self._policy.head
        among = min(among or len(head.weight), len(head.weight))
        if count > min(among, _MAX_TOP_K):
            raise InputError(f"top_k is at most {_MAX_TOP_K}, and at most the vocabulary")
        logprobs = np.empty((batch.targets, count), np.float32)
        ids = np.empty((batch.targets, count), np.int32)
        for micro in micro_batches:
            found = head.top_k(self._policy.hidden_states(batch, micro), count, among)
            index = target_index(batch, micro)
            logprobs[index], ids[index] = (part.cpu().numpy() for part in found)
        return logprobs.ravel(), ids.ravel()
