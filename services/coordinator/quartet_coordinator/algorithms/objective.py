"""What a supervised objective is, and the arithmetic that several share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quartet.batch import PER_SEQUENCE, Batch, Floats, Offsets, offsets_of
from quartet.client.types import Tokens, joined
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.data.readers import Reader
from quartet_coordinator.settings.steps import TrainConfig
from quartet_coordinator.types import Example


def averaging(lengths: Offsets, train: TrainConfig, max_new_tokens: int) -> Floats:
    """Returns each sequence's weight per target in the update's loss, given its targets' count."""
    divisors = {"sequence": lengths, "token": lengths.mean(), "constant": max_new_tokens, "sum": 1}
    weights = np.ones(len(lengths)) / len(lengths) / divisors[train.average]
    return np.asarray(weights, np.float32)


@dataclass(frozen=True)
class ExampleBatch:
    """These are the examples of one update, whose R responses have N targets."""

    train: TrainConfig
    max_new_tokens: int
    examples: Sequence[Example]
    heads: Sequence[str] = ()
    kl: float = 0.0  # with `Objective.mismatches`, the mean log-ratio of the mismatched responses

    @cached_property
    def responses(self) -> list[Sequence[Tokens]]:
        return [response for example in self.examples for response in example.responses]

    @cached_property
    def lengths(self) -> Offsets:
        """This counts each response's targets, [R]."""
        return np.array(
            [sum(np.count_nonzero(s.mask) for s in response) for response in self.responses]
        )

    @cached_property
    def reference(self) -> Floats:
        """This is each response's log-probability under the reference, [R]."""
        return np.concatenate([example.reference for example in self.examples], dtype=np.float32)

    def averaging(self, lengths: Offsets) -> Floats:
        return averaging(lengths, self.train, self.max_new_tokens)

    def sums(self, per_target: ArrayLike) -> np.ndarray:
        """Adds up a value over each response's targets, [R]."""
        return np.add.reduceat(np.asarray(per_target, np.float64), offsets_of(self.lengths)[:-1])

    def to_batch(self, **columns: Any) -> Batch:
        """Builds the trainer's batch. Give a per-sequence column one value for each response."""
        arrays = {name: np.asarray(array) for name, array in columns.items() if array is not None}
        sizes = list(map(len, self.responses))
        if max(sizes) > 1:
            arrays["responses"] = np.arange(len(sizes), dtype=np.int32)
            arrays |= {k: v.repeat(sizes) for k, v in arrays.items() if k in PER_SEQUENCE}
        return joined([sequence for response in self.responses for sequence in response], **arrays)


@dataclass(frozen=True)
class LossInputs:
    batch: Batch
    loss: pb.StepSpec  # with only its loss set
    units: int  # how many things the loss is a mean over


@dataclass(frozen=True)
class Objective:
    read: Reader[Example]
    build_loss: Callable[[ExampleBatch], LossInputs]
    # It turns the trainer's outputs, [N, outputs], into arrays whose means are reported.
    metrics: Callable[[ExampleBatch, Floats], Mapping[str, np.ndarray]]
    settings: Sequence[str] = ()  # the keys of [train] that only some objectives use
    head: pb.Head.ValueType = pb.HEAD_POLICY
    averages: bool = True  # `train.average` weights its targets
    needs_reference: bool = False
    mismatches: bool = False  # it needs each prompt with another row's response, too
    conditions: bool = False  # it adds each response's score to its prompt
