"""The update under way, and the order in which its calls must come."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from quartet.batch import Batch
from quartet.errors import InputError, StateError
from quartet.models.packing import MicroBatch
from quartet.v1 import trainer_pb2 as pb

# Adam divides the gradient by the scale's inverse, in float32.
_MIN_SCALE, _MAX_SCALE = 1e-12, 1e12


@dataclass(frozen=True)
class PlannedBatch:
    batch: Batch
    spec: pb.StepSpec
    micro_batches: list[MicroBatch]  # those that this rank runs
    index: int  # its place among the update's batches


@dataclass
class OpenUpdate:
    """Records what ForwardBackward has been given since the last optimizer step."""

    number: int
    batches: int = 0
    has_last: bool = False
    has_gradient: bool = False
    withheld: bool = False
    # The batches are retained only if they may have to run again: for float16 or a router loss.
    retained: list[PlannedBatch] = field(default_factory=list)
    router_slopes: Tensor | None = None

    def check_batch(self, spec: pb.ForwardBackwardSpec) -> None:
        if spec.step.measure_only:
            return
        self._check_number(spec.step.update)
        if self.has_last:
            raise StateError(f"update {self.number} has had its last batch")
        if spec.index != self.batches:
            raise StateError(f"the update's next batch is {self.batches}, not {spec.index}")

    def check_optim_step(self, request: pb.OptimStepRequest) -> None:
        if not 0 <= request.learning_rate < math.inf:
            raise InputError("the learning rate must be finite and not negative")
        if not _MIN_SCALE <= (request.gradient_scale or 1) <= _MAX_SCALE:
            raise InputError(f"the gradient's scale must be from {_MIN_SCALE:g} to {_MAX_SCALE:g}")
        self._check_number(request.update)
        if not self.batches:
            raise StateError(f"update {self.number} has had no batch")
        if request.batches != self.batches:
            raise StateError(f"the update has had {self.batches} batches, not {request.batches}")

    def _check_number(self, number: int) -> None:
        if number != self.number:
            raise StateError(f"the next update is {self.number}, not {number}")
        if self.withheld:
            raise InputError("an update was withheld; load or restore the model before the next")
