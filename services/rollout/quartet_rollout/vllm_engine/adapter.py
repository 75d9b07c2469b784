"""Receiving an adapter for vLLM, which reads one only from a folder.

An adapter is small, so this process receives it for all the workers, in host memory.
"""

import tempfile
from pathlib import Path

import torch
from vllm.lora.request import LoRARequest

from quartet.models.adapters import adapter_weights, add_adapter, save_adapter
from quartet.v1 import rollout_pb2, types_pb2
from quartet.weights.route import WeightReceiver
from quartet_rollout.vllm_engine.names import names_in_whole, trained_skeleton, whole_skeleton

DEVICE = torch.device("cpu")


class AdapterReceiver:
    def __init__(self, spec: types_pb2.ModelSpec) -> None:
        self._spec = spec
        skeleton = trained_skeleton(spec)
        add_adapter(skeleton, spec.adapter, None)
        # vLLM silently skips any adapter layer that lacks its name in the whole model.
        self._names = names_in_whole(skeleton, whole_skeleton(spec.name))
        self._weights = {
            name: torch.zeros_like(weight, device=DEVICE, dtype=torch.float32)
            for name, weight in adapter_weights(skeleton).items()
        }
        self._receiver: WeightReceiver | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="quartet-adapter-")
        self.request = LoRARequest("policy", 1, self._folder.name)
        self._save()

    def _save(self) -> None:
        weights = {self._names[name]: weight for name, weight in self._weights.items()}
        save_adapter(Path(self._folder.name), weights, self._spec)

    def join_route(self, membership: rollout_pb2.Membership) -> None:
        self.leave_route()
        self._receiver = WeightReceiver(membership.route, membership.index, DEVICE)
        self._receiver.manifest.check_fits(self._weights)

    def receive(self, version: int) -> None:
        assert self._receiver is not None
        self._receiver.receive_into(self._weights, version)
        self._save()

    def leave_route(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.close()
