"""An exponential moving average of the weights."""

from torch import Tensor, nn

from quartet_trainer.engine import Engine


class WeightAverage:
    """It lies in rank 0's host memory, in float32. All ranks take part in gathering."""

    def __init__(self, network: nn.Module, engine: Engine, decay: float, rank: int) -> None:
        self._network = network
        self._engine = engine
        self._decay = decay
        self._keeps = rank == 0
        self.weights: dict[str, Tensor] = {}
        self.update()

    def update(self) -> None:
        for name, parameter in self._network.named_parameters():
            weight = self._engine.read_state(parameter, "weight")
            if name in self.weights:
                self.weights[name].lerp_(weight.cpu(), 1 - self._decay)
            elif self._keeps:
                self.weights[name] = weight.to("cpu", copy=True)
