"""How a trainer's ranks divide its work.

Neighbouring ranks divide the layers' matrices, neighbouring sets of those divide a micro-batch's
tokens, and the resulting teams divide the micro-batches. ZeRO shards over all ranks that hold the
same part of the matrices.
"""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from quartet.errors import InputError


@functools.cache
def _group(size: int, stride: int) -> dist.ProcessGroup:
    """This rank's, of `size` ranks that lie `stride` apart. All ranks call it."""
    ranks = torch.arange(dist.get_world_size()).view(-1, size, stride).mT.reshape(-1, size)
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(ranks.tolist())[0]
    return group


class Mesh:
    """Its `get_...` methods are what DeepSpeed asks of a model-parallel unit."""

    def __init__(self, tensor: int, sequence: int) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        if size % (tensor * sequence):
            raise InputError(f"{size} ranks cannot form teams of {tensor} x {sequence}")
        self.tensor, self.sequence = tensor, sequence
        self.teams = size // (tensor * sequence)
        self.team, place = divmod(rank, tensor * sequence)
        self.leads = place == 0  # all of a team have the same results, and this one reports them
        self.tensor_group = _group(tensor, 1) if tensor > 1 else None
        self.sequence_group = _group(sequence, tensor) if sequence > 1 else None
        self.zero_group = _group(size // tensor, tensor) if tensor > 1 else dist.group.WORLD

    def part(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """This rank's part of a value for `parameter`."""
        if (axis := getattr(parameter, "divided_axis", None)) is None:
            return whole
        return whole.chunk(self.tensor, axis)[self.get_model_parallel_rank()].contiguous()

    def whole(self, parameter: Tensor, part: Tensor) -> Tensor:
        if (axis := getattr(parameter, "divided_axis", None)) is None:
            return part
        parts = [torch.empty_like(part) for _ in range(self.tensor)]
        dist.all_gather(parts, part.detach().contiguous(), self.tensor_group)
        return torch.cat(parts, axis)

    def whole_shape(self, parameter: Tensor) -> torch.Size:
        shape = list(getattr(parameter, "ds_shape", parameter.shape))
        if (axis := getattr(parameter, "divided_axis", None)) is not None:
            shape[axis] *= self.tensor
        return torch.Size(shape)

    def get_model_parallel_group(self) -> dist.ProcessGroup | None:
        return self.tensor_group

    def get_model_parallel_world_size(self) -> int:
        return self.tensor

    def get_model_parallel_rank(self) -> int:
        return dist.get_rank() % self.tensor

    def get_data_parallel_group(self) -> dist.ProcessGroup | None:
        return self.zero_group

    def get_data_parallel_world_size(self) -> int:
        return self.teams * self.sequence

    def get_data_parallel_rank(self) -> int:
        return dist.get_rank() // self.tensor
