"""The network to train, loaded whole on each rank or straight into its shards."""

import contextlib
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from quartet.errors import InputError
from quartet.layouts import sequence_parallel_obstacle
from quartet.models.adapters import adapter_weights, add_adapter, first_weight, load_base, plan_of
from quartet.models.decoder import Decoder
from quartet.models.new_tokens import token_layers
from quartet.models.policy import Policy
from quartet.models.starting_weights import StartingWeights
from quartet.models.vision_inputs import VisionInputs, vision_parameters
from quartet.pretrained import admit_code
from quartet.v1 import trainer_pb2 as pb
from quartet_trainer.engine import deepspeed_config, zero_stage
from quartet_trainer.mesh import Mesh
from quartet_trainer.ranks import Ranks
from quartet_trainer.scalar_head import ScalarHeadModel, stored_model
from quartet_trainer.stored import StoredModel
from quartet_trainer.tensor_parallel import apply_tensor_parallelism


def build_network(
    request: pb.TrainerServiceLoadRequest, ranks: Ranks, mesh: Mesh
) -> Policy | ScalarHeadModel:
    """Loads the model, its adapter and its head. All ranks call it."""
    spec, device = request.model, ranks.device
    in_shards = mesh.tp_size > 1 or zero_stage(request, ranks) == 3
    with ranks.sharing_errors():
        admit_code(spec.name, spec.trust_remote_code)
        if spec.four_bit and (in_shards or not spec.HasField("adapter")):
            raise InputError("4-bit weights need an adapter, and cannot be divided among ranks")
        if spec.sees and mesh.tp_size * mesh.sp_size > 1:
            raise InputError("a multimodal model cannot be divided by tensor or by sequence")
        stored = stored_model(request, device)
        if in_shards:
            model = stored.skeleton()
        else:
            model = load_base(stored.kind, spec, device, stored.new_head)
        plan = plan_of(model, spec)
        start = StartingWeights(model, plan, spec)
        config = model.config.get_text_config()
        if obstacle := sequence_parallel_obstacle(config, mesh.sp_size, mesh.tp_size):
            raise InputError(obstacle)
        by_stored_name = dict(model.named_parameters(remove_duplicate=False))
        saved = add_adapter(model, plan, None if in_shards else request.seed, spec.adapter.dropout)
        if request.freeze_vision or not spec.sees:
            for parameter in vision_parameters(model):
                parameter.requires_grad_(False)
        finish = apply_tensor_parallelism(model, mesh) if mesh.tp_size > 1 else lambda: None
    if in_shards:
        _ShardLoader(model, request, ranks, mesh).fill(stored, by_stored_name, start, saved)
    finish()
    with _gathering(model):
        if request.head == pb.HEAD_POLICY:
            network: Policy | ScalarHeadModel = Policy(model, VisionInputs.of(model, spec))
        else:
            network = ScalarHeadModel(model, request)
    _check_same_packing(network.decoder, ranks)
    if mesh.sp_size > 1 and not network.decoder.packs:
        raise InputError(f"a {config.model_type} runs padded; set train.sequence_parallel = 1")
    network.decoder.sequence_group = mesh.sp_group
    return network


def _check_same_packing(decoder: Decoder, ranks: Ranks) -> None:
    """Each rank plans the micro-batches for all, so ranks that differ would train wrongly."""
    mode = "packed" if decoder.packs else "padded"
    if decoder.trims_last_layer:
        mode += " with a trimmed last layer"
    first, *others = ranks.gather_text(mode)
    for rank, other in enumerate(others, 1):
        if other != first:
            raise InputError(
                f"rank 0 runs the model {first}, but rank {rank} runs it {other}; "
                "check that their devices are sound and that their libraries are the same"
            )


class _ShardLoader:
    """Gives a skeleton's parameters their values, and keeps only this rank's share of each."""

    def __init__(
        self,
        model: PreTrainedModel,
        request: pb.TrainerServiceLoadRequest,
        ranks: Ranks,
        mesh: Mesh,
    ) -> None:
        self._model, self._seed, self._device, self._mesh = model, request.seed, ranks.device, mesh
        # A classifier's head is still to be set up. It is small, and DeepSpeed shards it later.
        large = [model.base_model, model.get_output_embeddings() or model.base_model]
        self._large = {id(parameter) for module in large for parameter in module.parameters()}
        self._zero = None
        if zero_stage(request, ranks) == 3:
            self._zero = deepspeed.zero.Init(
                data_parallel_group=mesh.zero_group,
                config_dict_or_path=deepspeed_config(request, ranks, parameters=0),
                mpu=mesh if mesh.tp_size > 1 else None,
            )

    def _materialize(self, parameter: Tensor, whole: Tensor) -> None:
        if not parameter.is_meta:
            return
        part = self._mesh.shard(parameter, whole)
        value = torch.empty_like(parameter, device=self._device).copy_(part)
        loaded = nn.Parameter(value, parameter.requires_grad)
        vars(loaded).update(vars(parameter))
        torch.utils.swap_tensors(parameter, loaded)
        if self._zero is not None and id(parameter) in self._large:
            self._zero._convert_to_zero_parameters([parameter])

    def fill(
        self,
        stored: StoredModel,
        parameters: dict[str, nn.Parameter],
        start: StartingWeights,
        saved: dict[str, Tensor],
    ) -> None:
        layers = token_layers(self._model)
        adapted = {id(layer.weight): layer for layer in layers if hasattr(layer, "row_ids")}

        def load(stored_name: str, stored_value: Tensor) -> None:
            for name, value in start.of(stored_name, stored_value):
                self._materialize(parameter := parameters[name], value)
                if layer := adapted.get(id(parameter)):
                    self._materialize(layer.weight_rows, value[layer.row_ids])

        stored.stream(load)
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._device, copy=True))
        for name, weight in adapter_weights(self._model).items():
            if weight.is_meta:
                shape = self._mesh.full_shape(weight)
                self._materialize(weight, first_weight(name, shape, self._seed, saved))


@contextlib.contextmanager
def _gathering(model: PreTrainedModel) -> Iterator[None]:
    """Lets a model in ZeRO-3's shards run before DeepSpeed has it, one block at a time."""
    head = list((model.get_output_embeddings() or nn.Identity()).parameters())
    hooked = set(map(id, head))

    def hook(module: nn.Module, parameters: list[nn.Parameter]) -> list[Any]:
        held = contextlib.ExitStack()
        return [
            module.register_forward_pre_hook(
                lambda *_: held.enter_context(deepspeed.zero.GatheredParameters(parameters))
            ),
            module.register_forward_hook(lambda *_: held.close(), always_call=True),
        ]

    with contextlib.ExitStack() as stack:
        stack.enter_context(deepspeed.zero.GatheredParameters(head))
        for module in model.modules():
            parameters = module.parameters(recurse=isinstance(module, GradientCheckpointingLayer))
            if sharded := [p for p in parameters if hasattr(p, "ds_id") and id(p) not in hooked]:
                hooked.update(map(id, sharded))
                for handle in hook(module, sharded):
                    stack.enter_context(handle)
        yield
