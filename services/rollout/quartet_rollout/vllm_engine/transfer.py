"""Quartet's routes as a vLLM weight-transfer backend. This runs in vLLM's worker process."""

from dataclasses import dataclass

import torch
from google.protobuf import json_format
from transformers.core_model_loading import revert_weight_conversion
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from quartet.models.loading import from_pretrained, named_weights
from quartet.models.sight import language_model_class
from quartet.pretrained import load_config
from quartet.v1 import rollout_pb2, types_pb2
from quartet.weights.route import WeightReceiver


@dataclass
class Membership(WeightTransferInitInfo):
    # A ModelSpec, and rollout.proto's Memberships, as JSON.
    model: str
    workers: list[str]


@dataclass
class Update(WeightTransferUpdateInfo):
    version: int


class RouteTransferEngine(WeightTransferEngine[Membership, Update]):
    init_info_cls = Membership
    update_info_cls = Update
    _receiver: WeightReceiver | None = None

    def init_transfer_engine(self, init_info: Membership) -> None:
        self.shutdown()
        own = json_format.Parse(
            init_info.workers[self.parallel_config.rank], rollout_pb2.Membership()
        )
        self._receiver = WeightReceiver(own.route, own.index, self.device)
        # The trainer sends tensors as transformers holds them, with experts stacked, for instance.
        # vLLM expects them as a checkpoint does. A model without weights knows the mapping.
        spec = json_format.Parse(init_info.model, types_pb2.ModelSpec())
        kind = language_model_class(spec)
        if spec.sees:
            # A tower's names depend on which release of transformers saved it.
            self._skeleton = from_pretrained(kind, spec.name, {}, device_map="meta")
        else:
            with torch.device("meta"):
                self._skeleton = kind.from_config(load_config(spec.name))
        self._receiver.manifest.check_fits(named_weights(self._skeleton))

    def start_weight_update(self) -> None:
        start_reload(self.model)

    @torch.no_grad()
    def receive_weights(self, update_info: Update) -> None:
        assert self._receiver is not None
        # A layerwise reload keeps tensors until their layer is whole, which outlasts the bucket.
        keeps = not reloads_directly(self.model)
        # Every worker gets whole tensors, and takes the part that is its own.
        self.model.load_weights(
            (name, tensor.clone() if keeps else tensor)
            for bucket in self._receiver.receive(update_info.version)
            for name, tensor in revert_weight_conversion(self._skeleton, bucket).items()
        )

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        if self.device.type == "cpu":
            self._repack_experts()

    def _repack_experts(self) -> None:
        """vLLM 0.36 puts experts into its CPU kernel's layout on the first load, but not later."""
        for layer in self.model.modules():
            kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
            if kernel is not None and "w13_weight" in layer._parameters:
                kernel.fused_experts.process_weights_after_loading(layer)

    def shutdown(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.close()
