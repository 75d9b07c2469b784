"""An exponential moving average of the weights."""

from collections.abc import Collection

from torch import Tensor

from quartet_trainer.engine import Engine


class WeightAverage:
    """Each rank averages the tensors in `names`, in float32 on the host. All ranks call it."""

    def __init__(self, engine: Engine, decay: float, names: Collection[str]) -> None:
        self._engine, self._decay, self._names = engine, decay, names
        self.weights: dict[str, Tensor] = {}
        self.update()

    def update(self) -> None:
        for name, parameter in self._engine.trained.items():
            weight = self._engine.read_state(parameter, "weight")
            if name in self.weights:
                self.weights[name].lerp_(weight.cpu(), 1 - self._decay)
            elif name in self._names:
                self.weights[name] = weight.to("cpu", copy=True)
