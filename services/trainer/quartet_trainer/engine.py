"""A network and its optimizer under DeepSpeed."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from quartet.v1 import trainer_pb2
from quartet_trainer import muon

# On a CPU, DeepSpeed would otherwise compile a shared-memory collective at start-up.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _zero_stage(request: trainer_pb2.TrainerServiceLoadRequest, bf16: bool, ranks: int) -> int:
    if request.HasField("zero_stage"):
        return max(request.zero_stage, int(bf16))
    return 2 if bf16 or ranks > 1 else 0


def _recompute_layers(network: nn.Module) -> None:
    # transformers' own switch acts only in training mode, which would also turn dropout on.
    for layer in network.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


class Engine:
    def __init__(
        self, network: nn.Module, request: trainer_pb2.TrainerServiceLoadRequest, ranks: int
    ) -> None:
        first = next(network.parameters())
        bf16, spec = first.dtype == torch.bfloat16, request.optimizer
        self.stage = _zero_stage(request, bf16, ranks)
        self.applied_updates = 0
        self._ranks = ranks
        self._max_norm = spec.max_grad_norm
        self._norm = math.nan
        chosen = request.HasField("activation_checkpointing")
        if request.activation_checkpointing if chosen else first.is_cuda:
            _recompute_layers(network)
        # ZeRO flattens what an optimizer sees, and Muon needs whole matrices. So Adam, at a rate of
        # 0, only keeps their momentum, sharded and saved like the rest, and `step` applies it.
        self._matrices = muon.matrices(network) if spec.muon_momentum else []
        self._weight_decay = spec.weight_decay
        taken = set(map(id, self._matrices))
        groups: list[dict[str, Any]] = [
            {"params": [p for p in network.parameters() if id(p) not in taken]}
        ]
        if self._matrices:
            groups.append(
                {"params": list(self._matrices), "lr": 0, "betas": (spec.muon_momentum, spec.beta2)}
            )
        self.adam = torch.optim.AdamW(
            groups,
            betas=(spec.beta1, spec.beta2),
            eps=spec.epsilon,
            weight_decay=spec.weight_decay,
            fused=True,
        )
        if self.stage == 0:
            self.adam.register_step_pre_hook(self._clip_or_skip)
        config = {
            # The caller says where an update ends and scales the loss, so these counts are unused.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self._max_norm if self.stage else 0,
            "zero_optimization": {"stage": self.stage, **_bucket_sizes(network)},
            "bf16": {"enabled": bf16, "check_grad_overflow": True},
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
        }
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
        self._engine = deepspeed.initialize(model=network, optimizer=self.adam, config=config)[0]
        if self.stage == 0 and ranks == 1:
            # It would copy the whole gradient out and back, to average it with nothing.
            self._engine.enable_backward_allreduce = False

    def _clip_or_skip(self, adam: Any, *_: object) -> None:
        """At stage 0 DeepSpeed would apply a NaN gradient. Fused AdamW can skip it, and clip."""
        parameters = (p for group in adam.param_groups for p in group["params"])
        gradients = [p.grad.view(-1) for p in parameters if p.grad is not None]
        norm = torch.stack([gradient @ gradient for gradient in gradients]).sum().sqrt()
        self._norm = norm.item()
        adam.found_inf = (~norm.isfinite()).float()
        adam.grad_scale = norm / self._max_norm if 0 < self._max_norm < self._norm else None

    def forward(self, *arguments: object, ends_update: bool = False) -> tuple[Tensor, ...]:
        self._engine.set_gradient_accumulation_boundary(ends_update)
        outputs: tuple[Tensor, ...] = self._engine(*arguments)
        return outputs

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over ranks, but the update's loss is their sum.
        self._engine.backward(loss * self._ranks)

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If it is not finite, nothing changed."""
        self.adam.param_groups[0]["lr"] = learning_rate
        self._engine.step()
        if self.stage:
            skipped = not self._engine.was_step_applied()
            self._norm = math.inf if skipped else float(self._engine.get_global_grad_norm())
        if math.isfinite(self._norm):
            self.applied_updates += 1
            if self._matrices and self.applied_updates == 1:
                # ZeRO-1 and 2 link parameters to Adam's state before its second group has any.
                getattr(self._engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
            for matrix in self._matrices:
                weight = self.read_state(matrix, "weight") * (
                    1 - learning_rate * self._weight_decay
                )
                change = learning_rate * muon.direction(self.read_state(matrix, "exp_avg"))
                self.write_state(matrix, "weight", (weight - change).contiguous())
        return self._norm

    @contextlib.contextmanager
    def gathered(self, tensors: Iterable[Tensor], *, writing: bool = False) -> Iterator[None]:
        """Makes tensors whole on every rank. Only ZeRO-3 shards them."""
        sharded = [tensor for tensor in tensors if hasattr(tensor, "ds_id")]
        with deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if writing else None):
            yield

    def read_state(self, parameter: nn.Parameter, key: str) -> Tensor:
        """A parameter's whole float32 `weight`, or one of Adam's moments. All ranks call it."""
        state: Tensor
        if self.stage == 0:
            state = parameter if key == "weight" else self.adam.state[parameter][key]
        elif key == "weight":
            state = deepspeed.utils.safe_get_full_fp32_param(parameter)
        else:
            state = deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
        return state.detach()

    @torch.no_grad()
    def write_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        if key == "weight":
            with self.gathered([parameter], writing=True):
                parameter.copy_(value)
            deepspeed.utils.safe_set_full_fp32_param(parameter, value)
        elif self.stage == 0:
            self.adam.state[parameter][key].copy_(value)
        else:
            deepspeed.utils.safe_set_full_optimizer_state(parameter, value, key)

    def set_applied_updates(self, count: int) -> None:
        self.applied_updates = count
        for state in self.adam.state.values():
            state["step"].fill_(count)

    def close(self) -> None:
        self._engine.destroy()


def _bucket_sizes(network: nn.Module) -> dict[str, int]:
    # DeepSpeed's buckets of 500M elements would dwarf a small model.
    size = min(200_000_000, max(4096, sum(p.numel() for p in network.parameters()) // 8))
    return {"reduce_bucket_size": size, "allgather_bucket_size": size // 2 * 2}
