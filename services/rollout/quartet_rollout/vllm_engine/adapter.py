"""Receiving an adapter for vLLM, which reads one only from a folder.

An adapter is small, so this process receives it for all the workers, in host memory.
"""

import tempfile
from pathlib import Path

import torch
from torch.nn import functional as F
from vllm.lora.request import LoRARequest

from quartet.models.adapter_plan import AdapterPlan, LowRank
from quartet.models.adapter_writing import save_adapter
from quartet.models.adapters import adapter_weights, add_adapter, matrix_names, plan_of
from quartet.models.towers import renaming
from quartet.pretrained import base_of
from quartet.v1 import rollout_pb2, types_pb2
from quartet.weights.route import WeightReceiver
from quartet_rollout.vllm_engine.names import trained_skeleton, whole_skeleton

DEVICE = torch.device("cpu")


class AdapterReceiver:
    def __init__(self, spec: types_pb2.ModelSpec) -> None:
        self._base, self._whole = base_of(spec.name), whole_skeleton(spec.name)
        skeleton = trained_skeleton(spec)
        plan = plan_of(skeleton, spec)
        self._names = matrix_names(skeleton, plan)
        self._changes = plan.changes
        self.rank = max(change.rank for change in plan.changes.values())
        # vLLM silently skips any adapter layer that lacks its name in the whole model.
        self._rename = renaming(skeleton, self._whole)
        saved = add_adapter(skeleton, plan, None)
        self._weights = {
            name: saved.get(name, torch.zeros(weight.shape)).to(torch.float32, copy=True)
            for name, weight in adapter_weights(skeleton).items()
        }
        self._receiver: WeightReceiver | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="quartet-adapter-")
        self.request = LoRARequest("policy", 1, self._folder.name)
        self._save()

    def _save(self) -> None:
        """Gives all layers one rank and a scale of 1, since vLLM reads no settings by layer."""
        weights = {}
        for weight, (down, up) in self._names.items():
            change = self._changes[weight]
            spare = self.rank - change.rank
            weights[self._rename(down)] = F.pad(self._weights[down], (0, 0, 0, spare))
            weights[self._rename(up)] = F.pad(self._weights[up] * change.scale, (0, spare))
        uniform = dict.fromkeys(self._changes, LowRank(self.rank, self.rank, rslora=False))
        plan = AdapterPlan(uniform).renamed(self._rename)
        save_adapter(Path(self._folder.name), self._whole, plan, weights, base=self._base)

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
