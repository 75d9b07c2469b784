"""How a trainer's ranks divide its work.

Neighbouring ranks divide the layers' matrices (tp), and neighbouring tp groups divide a
micro-batch's tokens (sp). The resulting model-parallel groups divide the micro-batches (dp). ZeRO
shards over all ranks that hold the same part of the matrices.
"""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from quartet.errors import InputError


@functools.cache
def _group(size: int, stride: int) -> dist.ProcessGroup:
    """Returns this rank's group of `size` ranks that lie `stride` apart. All ranks call it."""
    ranks = torch.arange(dist.get_world_size()).view(-1, size, stride).mT.reshape(-1, size)
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(ranks.tolist())[0]
    return group


class Mesh:
    """Holds the process groups. The `get_...` methods make it DeepSpeed's model-parallel unit."""

    def __init__(self, tp_size: int, sp_size: int) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        if size % (tp_size * sp_size):
            raise InputError(f"{size} ranks cannot form groups of {tp_size} x {sp_size}")
        self.tp_size, self.sp_size = tp_size, sp_size
        self.dp_size = size // (tp_size * sp_size)
        self.dp_rank, model_parallel_rank = divmod(rank, tp_size * sp_size)
        # All ranks of a model-parallel group have the same results, and its leader reports them.
        self.is_leader = model_parallel_rank == 0
        self.tp_group = _group(tp_size, 1) if tp_size > 1 else None
        self.sp_group = _group(sp_size, tp_size) if sp_size > 1 else None
        self.zero_group = _group(size // tp_size, tp_size) if tp_size > 1 else dist.group.WORLD

    def shard(self, parameter: Tensor, full: Tensor) -> Tensor:
        """Returns this rank's tensor-parallel shard of a value for `parameter`."""
        if (axis := getattr(parameter, "tp_axis", None)) is None:
            return full
        return full.chunk(self.tp_size, axis)[self.get_model_parallel_rank()].contiguous()

    def gather(self, parameter: Tensor, shard: Tensor) -> Tensor:
        if (axis := getattr(parameter, "tp_axis", None)) is None:
            return shard
        shards = [torch.empty_like(shard) for _ in range(self.tp_size)]
        dist.all_gather(shards, shard.detach().contiguous(), self.tp_group)
        return torch.cat(shards, axis)

    def full_shape(self, parameter: Tensor) -> torch.Size:
        shape = list(getattr(parameter, "ds_shape", parameter.shape))
        if (axis := getattr(parameter, "tp_axis", None)) is not None:
            shape[axis] *= self.tp_size
        return torch.Size(shape)

    def get_model_parallel_group(self) -> dist.ProcessGroup | None:
        return self.tp_group

    def get_model_parallel_world_size(self) -> int:
        return self.tp_size

    def get_model_parallel_rank(self) -> int:
        return dist.get_rank() % self.tp_size

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        return self.zero_group

    def get_data_parallel_world_size(self) -> int:
        return self.dp_size * self.sp_size

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank() // self.tp_size
