"""A batch's columns as a loss sees them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor

from quartet.batch import PER_SEQUENCE, Batch, Offsets
from quartet.models.device import to_device


@dataclass(frozen=True)
class Targets:
    """Holds [targets] columns for some of a batch. A sequence's value repeats at its targets."""

    weights: Tensor
    sequences: Tensor  # the sequence that each belongs to, or its response if that has several
    advantages: Tensor | None = None
    sampler_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    returns: Tensor | None = None
    old_values: Tensor | None = None
    baselines: Tensor | None = None
    classes: Tensor | None = None
    labels: Tensor | None = None
    teacher_logprobs: Tensor | None = None  # [targets, K]

    @classmethod
    def select(cls, batch: Batch, index: Offsets, device: torch.device) -> Self:
        sequences = np.searchsorted(batch.target_offsets, index, side="right") - 1
        names = {field.name for field in fields(cls)}
        arrays = {"sequences": batch.response_numbers[sequences].astype(np.int64)}
        for name, array in batch.columns().items():
            if name == "teacher_logprobs":
                array = array.reshape(batch.targets, -1)
            if name in names:
                arrays[name] = array[sequences if name in PER_SEQUENCE else index]
        return cls(**{name: to_device(array, device) for name, array in arrays.items()})

    def __getitem__(self, chunk: slice) -> Self:
        return type(self)(**{k: v[chunk] for k, v in vars(self).items() if v is not None})

    def sequence_sums(self, values: Tensor) -> Tensor:
        """Returns each sequence's sum of `values`, in the batch's order."""
        present, index = self.sequences.unique(return_inverse=True)
        return values.new_zeros(len(present)).index_add(0, index, values)

    def at_ends(self, values: Tensor | None) -> Tensor:
        """Returns the value at each sequence's last target."""
        assert values is not None
        _, counts = self.sequences.unique(return_counts=True)
        return values[self.sequences.argsort(stable=True)[counts.cumsum(0) - 1]]

    def sequence_mean(self, values: Tensor) -> Tensor:
        """Returns, at each target, the mean of `values` over its sequence."""
        _, index, counts = self.sequences.unique(return_inverse=True, return_counts=True)
        means: Tensor = values.new_zeros(len(counts)).index_add(0, index, values) / counts
        return means[index]
