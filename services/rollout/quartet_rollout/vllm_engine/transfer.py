"""Quartet's routes as a vLLM weight-transfer backend. This runs in vLLM's worker process."""

from dataclasses import dataclass

import torch
from google.protobuf import json_format
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly

from quartet.models.loading import named_weights
from quartet.v1 import rollout_pb2, types_pb2
from quartet.weights.route import WeightReceiver
from quartet_rollout.vllm_engine.names import CheckpointNames


@dataclass
class Membership(WeightTransferInitInfo):
    # These are a ModelSpec and rollout.proto's Memberships, as JSON.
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
        rank = self.parallel_config.rank
        worker = json_format.Parse(init_info.workers[rank], rollout_pb2.Membership())
        self._receiver = WeightReceiver(worker.route, worker.index, self.device)
        self._names = CheckpointNames(json_format.Parse(init_info.model, types_pb2.ModelSpec()))
        self._receiver.manifest.check_fits(named_weights(self._names.trained))

    def start_weight_update(self) -> None:
        start_reload(self.model)

    @torch.no_grad()
    def receive_weights(self, update_info: Update) -> None:
        assert self._receiver is not None
        # A layerwise reload keeps tensors until their layer is whole, which outlasts the bucket.
        must_copy = not reloads_directly(self.model)
        # Every worker gets whole tensors, and keeps only its shard.
        self.model.load_weights(
            (name, tensor.clone() if must_copy else tensor)
            for bucket in self._receiver.receive(update_info.version)
            for name, tensor in self._names.convert(bucket).items()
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
