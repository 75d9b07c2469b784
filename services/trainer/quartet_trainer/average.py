"""An exponential moving average of the weights."""

from collections.abc import Collection

from torch import Tensor

from quartet_trainer.engine import Engine


class WeightAverage:
    """Each rank keeps that of the tensors `own`, in float32 and host memory. All ranks gather."""

    def __init__(self, engine: Engine, decay: float, names: Collection[str]) -> None:
        self._engine = engine
        self._decay = decay
        self._names = names
        self.weights: dict[str, Tensor] = {}
        self.update()

    def update(self) -> None:
        for name, parameter in self._engine.trained.items():
            weight = self._engine.read_state(parameter, "weight")
            if name in self.weights:
                self.weights[name].lerp_(weight.cpu(), 1 - self._decay)
            elif name in self._names:
                self.weights[name] = weight.to("cpu", copy=True)
