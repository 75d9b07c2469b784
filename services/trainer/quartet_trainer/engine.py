"""A network and its optimizer under DeepSpeed."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from quartet.models.compilation import compiling
from quartet.models.device import dtype_for
from quartet.models.policy import Policy
from quartet.models.sleep import Parked, tensors_of
from quartet.v1 import trainer_pb2
from quartet_trainer import muon
from quartet_trainer.mesh import Mesh
from quartet_trainer.ranks import Ranks
from quartet_trainer.scalar_head import ScalarHeadModel

# DeepSpeed would run a compiler to fill this in and then, on a CPU, build a collective of its own.
deepspeed.ops.__compatible_ops__ = {}

_FIRST_SCALE_POWER = 16


def join_deepspeed() -> None:
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
    if torch.distributed.get_backend() == "gloo":
        # DeepSpeed asks oneDNN, though torch computes in float16 on any CPU.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    else:
        # DeepSpeed would take norms in float64. A GPU sums pairwise, so float32 is precise enough.
        deepspeed.get_accelerator().is_fp64_supported = lambda: False


def _is_16_bit(request: trainer_pb2.TrainerServiceLoadRequest, ranks: Ranks) -> bool:
    return dtype_for(request.model.precision, ranks.device) != torch.float32


def zero_stage(request: trainer_pb2.TrainerServiceLoadRequest, ranks: Ranks) -> int:
    # Only ZeRO's optimizers accumulate in float32, offload, and take a norm over divided matrices.
    needs_zero = _is_16_bit(request, ranks) or request.offload or request.tensor_parallel > 1
    if request.HasField("zero_stage"):
        return max(request.zero_stage, 1) if needs_zero else request.zero_stage
    if request.offload == trainer_pb2.OFFLOAD_ALL:
        return 3
    return 2 if needs_zero or ranks.size > 1 else 0


def _needs_no_reduction(request: trainer_pb2.TrainerServiceLoadRequest, ranks: Ranks) -> bool:
    """Says whether ZeRO-2 only has to add a single rank's 16-bit gradients to their float32 sum."""
    is_single_zero2 = ranks.size == 1 and zero_stage(request, ranks) == 2
    return is_single_zero2 and _is_16_bit(request, ranks) and not request.offload


def deepspeed_config(
    request: trainer_pb2.TrainerServiceLoadRequest, ranks: Ranks, parameters: int
) -> dict[str, Any]:
    stage, dtype = zero_stage(request, ranks), dtype_for(request.model.precision, ranks.device)
    # DeepSpeed's buckets, of up to 1,000M elements, would dwarf a small model.
    bucket = min(200_000_000, max(4096, parameters // 16)) // 2 * 2
    zero: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "stage3_prefetch_bucket_size": bucket,
        "stage3_max_live_parameters": 2 * bucket,
        "stage3_max_reuse_distance": 2 * bucket,
        "sub_group_size": bucket,
    }
    if _needs_no_reduction(request, ranks):
        # A gradient that is larger than the bucket is not copied into it.
        zero["reduce_bucket_size"] = min(bucket, 1 << 20)
    to_cpu = {"device": "cpu", "pin_memory": ranks.device.type == "cuda"}
    if request.offload:
        zero["offload_optimizer"] = to_cpu
    if request.offload == trainer_pb2.OFFLOAD_ALL:
        zero["offload_param"] = to_cpu
    return {
        # The caller says where an update ends and scales the loss, so these counts are unused.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": request.optimizer.max_grad_norm if stage else 0,
        "zero_optimization": zero,
        # DeepSpeed's own Adam for the host needs a compiler, and torch's is fused there too.
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "fp16": {
            "enabled": dtype == torch.float16,
            "initial_scale_power": _FIRST_SCALE_POWER,
            "hysteresis": 1,
        },
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
    }


def _recompute_layers(network: nn.Module, kept: int) -> None:
    """Turns on activation checkpointing in all but the last `kept` layers."""
    layers = [layer for layer in network.modules() if isinstance(layer, GradientCheckpointingLayer)]
    # transformers' own switch acts only in training mode, which would also turn dropout on.
    for layer in layers[: max(0, len(layers) - kept)]:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _add_bucket_to_gradient(optimizer: Any, _: Tensor, dtype: torch.dtype) -> None:
    """Replaces ZeRO-2's reduction on a single rank, where it would copy the bucket five times."""
    for group, index, identifier in optimizer.ipg_buckets[dtype].params:
        gradient = optimizer.bit16_groups[group][index].grad.view(-1)
        total = optimizer._get_compact_grad_partition_slice(group, 0, identifier, len(gradient))
        total.add_(gradient)


class Engine:
    def __init__(
        self,
        network: Policy | ScalarHeadModel,
        request: trainer_pb2.TrainerServiceLoadRequest,
        ranks: Ranks,
        mesh: Mesh,
    ) -> None:
        spec = request.optimizer
        self.stage = zero_stage(request, ranks)
        self.trained = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.applied_updates = 0
        self._network, self._device, self._mesh = network, ranks.device, mesh
        self._parked_weights, self._parked_state = Parked(), Parked()
        self._max_norm = spec.max_grad_norm
        self._norm, self._gradient_scale = math.nan, 1.0
        is_set = request.HasField("activation_checkpointing")
        if request.activation_checkpointing if is_set else ranks.device.type == "cuda":
            # A padded model keeps no layers, since its attention may need quadratic memory.
            _recompute_layers(network, request.kept_layers if network.decoder.packs else 0)
        # ZeRO flattens what an optimizer sees, and Muon needs whole matrices. So Adam, at a rate of
        # 0, only keeps their momentum, sharded and saved like the rest, and `step` applies it.
        matrices = muon.matrices(network) if spec.muon_momentum else []
        self._muon_matrices = [matrix for matrix in matrices if matrix.requires_grad]
        self._weight_decay = spec.weight_decay
        muon_ids = set(map(id, self._muon_matrices))
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.trained.values() if id(p) not in muon_ids]}
        ]
        if self._muon_matrices:
            betas = spec.muon_momentum, spec.beta2
            groups.append({"params": list(self._muon_matrices), "lr": 0, "betas": betas})
        self.adam: Any = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            betas=(spec.beta1, spec.beta2),
            eps=spec.epsilon,
            weight_decay=spec.weight_decay,
            fused=True,
        )
        if self.stage == 0:
            self.adam.register_step_pre_hook(self._clip_or_skip)
        size = sum(getattr(p, "ds_numel", p.numel()) for p in network.parameters())
        config = deepspeed_config(request, ranks, size)
        # DeepSpeed would otherwise keep the last model's model-parallel unit.
        deepspeed.utils.groups.mpu = mpu = mesh if mesh.tp_size > 1 else None
        self._engine, *_ = deepspeed.initialize(
            model=network, optimizer=self.adam, config=config, mpu=mpu
        )
        self.scaler = self._engine.optimizer.loss_scaler if config["fp16"]["enabled"] else None
        if self.scaler:
            self.scaler.raise_error_at_min_scale = False
        if self.stage == 0 and ranks.size == 1:
            # DeepSpeed would copy the whole gradient out and back, to average it with nothing.
            self._engine.enable_backward_allreduce = False
        if _needs_no_reduction(request, ranks):
            optimizer = self._engine.optimizer
            optimizer.average_tensor = partial(_add_bucket_to_gradient, optimizer)

    def _clip_or_skip(self, adam: Any, *_: object) -> None:
        """Has fused AdamW clip the gradient, or skip a NaN one, which ZeRO-0 would apply."""
        gradients = []
        for parameter in (p for group in adam.param_groups for p in group["params"]):
            # ZeRO gives unused parameters, such as LLaVA's last vision layer, zeros too.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad.view(-1))
        norm = torch.stack([gradient @ gradient for gradient in gradients]).sum().sqrt()
        self._norm = norm.item() * self._gradient_scale
        adam.found_inf = (~norm.isfinite()).float()
        if 0 < self._max_norm < self._norm:
            adam.grad_scale = norm / self._max_norm

    def forward(self, *arguments: object, ends_update: bool = False) -> tuple[Tensor, ...]:
        self._engine.set_gradient_accumulation_boundary(ends_update)
        with compiling():
            outputs: tuple[Tensor, ...] = self._engine(*arguments)
        return outputs

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, but the update's loss is the data-parallel sum.
        with compiling():
            self._engine.backward(loss * self._mesh.dp_size)

    def step(self, learning_rate: float, gradient_scale: float = 1) -> float:
        """Returns the scaled norm before clipping. If it is not finite, nothing changed."""
        if len(self._muon_matrices) < len(self.trained):
            self.adam.param_groups[0]["lr"] = learning_rate
        # Fused AdamW divides the gradient as it reads it, so clipping sees the unscaled gradient.
        self._gradient_scale = gradient_scale
        self.adam.grad_scale = None if gradient_scale == 1 else torch.tensor(1 / gradient_scale)
        if self.stage:
            self._engine.optimizer.clip_grad = self._max_norm / gradient_scale
        self._step_deepspeed()
        if self.stage:
            applied = self._engine.was_step_applied()
            norm = float(self._engine.get_global_grad_norm()) if applied else math.inf
            self._norm = norm * gradient_scale
        if math.isfinite(self._norm):
            self.applied_updates += 1
            if self._muon_matrices and self.applied_updates == 1:
                # ZeRO-1 and 2 link parameters to Adam's state before its second group has any.
                getattr(self._engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
            decay = 1 - learning_rate * self._weight_decay
            for matrix in self._muon_matrices:
                weight = self.read_state(matrix, "weight") * decay
                change = learning_rate * muon.direction(self.read_state(matrix, "exp_avg"))
                self.write_state(matrix, "weight", (weight - change).contiguous())
        return self._norm

    def _step_deepspeed(self) -> None:
        # A forward pass since the update's last backward pass has unset the boundary.
        self._engine.set_gradient_accumulation_boundary(True)
        self._engine.step()

    def discard_gradient(self) -> None:
        """Clears a gradient whose accumulation has ended, and changes nothing else."""
        if self.stage == 0:
            self._engine.zero_grad()
            return
        # Only a step clears all of ZeRO's buffers, so it takes one that fused AdamW skips.
        scaler_state = dict(vars(self.scaler)) if self.scaler else {}
        self.adam.found_inf = torch.ones(())
        self._step_deepspeed()
        self.adam.found_inf = None
        if self.scaler:
            vars(self.scaler).update(scaler_state)

    @contextlib.contextmanager
    def gathered(self, tensors: Iterable[Tensor], *, writing: bool = False) -> Iterator[None]:
        """Makes tensors whole on every rank. Only ZeRO-3 shards them."""
        sharded = [tensor for tensor in tensors if hasattr(tensor, "ds_id")]
        with deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if writing else None):
            yield

    def trained_shards(self) -> list[Tensor]:
        """Returns this rank's parts of the trained weights, as the next pass will read them."""
        if self.stage == 3:
            # Small weights would stay gathered, and a pass would read those copies.
            self._engine.optimizer.empty_partition_cache()
        return [getattr(weight, "ds_tensor", weight).detach() for weight in self.trained.values()]

    def read_state(self, parameter: nn.Parameter, key: str) -> Tensor:
        """Returns a parameter's full float32 `weight` or an Adam moment. All ranks call it."""
        state: Tensor
        if self.stage == 0:
            state = parameter if key == "weight" else self.adam.state[parameter][key]
        elif key == "weight":
            state = deepspeed.utils.safe_get_full_fp32_param(parameter)
        else:
            state = deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
        return self._mesh.gather(parameter, state.detach())

    @torch.no_grad()
    def write_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        value = self._mesh.shard(parameter, value)
        if key == "weight":
            with self.gathered([parameter], writing=True):
                parameter.copy_(value)
        if self.stage == 3:
            # DeepSpeed's setters for whole tensors fail where the ranks do not divide one.
            size, shards = parameter.ds_tensor.numel(), self._mesh.get_data_parallel_world_size()  # type: ignore[attr-defined]
            padded = nn.functional.pad(value.flatten(), (0, size * shards - value.numel()))
            value = padded.view(shards, size)[self._mesh.get_data_parallel_rank()]
        extent = "local" if self.stage == 3 else "full"
        if key == "weight":
            getattr(deepspeed.utils, f"safe_set_{extent}_fp32_param")(parameter, value)
        elif self.stage == 0:
            self.adam.state[parameter][key].copy_(value)
        else:
            getattr(deepspeed.utils, f"safe_set_{extent}_optimizer_state")(parameter, value, key)

    def set_applied_updates(self, count: int) -> None:
        self.applied_updates = count
        for state in self.adam.state.values():
            state["step"].fill_(count)

    def sleep(self, published: Iterable[Tensor], *, keep_weights: bool) -> int:
        """Returns the bytes freed. With `keep_weights`, the weights to publish stay in place."""
        parameters = [tensor for tensor in published if isinstance(tensor, nn.Parameter)]
        weights = list(tensors_of([*self.trained.values(), *parameters]))
        kept = {weight.untyped_storage().data_ptr() for weight in weights}
        optimizer = self._engine.optimizer
        state = _tensors_in([vars(optimizer), self.adam.state, self.adam.param_groups])
        state = itertools.chain(state, tensors_of(self._network.parameters()))
        others = [tensor for tensor in state if tensor.untyped_storage().data_ptr() not in kept]
        freed = self._parked_state.add(others, self._device)
        return freed if keep_weights else freed + self._parked_weights.add(weights, self._device)

    def wake(self, *, weights_only: bool = False) -> None:
        self._parked_weights.restore()
        if not weights_only:
            self._parked_state.restore()

    def close(self) -> None:
        self._engine.destroy()


def _tensors_in(value: object, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        if value.is_leaf and value.grad is not None:
            yield value.grad
    elif depth and isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)
