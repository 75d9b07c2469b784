"""What the service's models have in common."""

from torch import nn

from quartet.models.device import local_device
from quartet.models.sleep import Parked


class Frozen:
    """Holds a model that sleeps until it is next used."""

    def __init__(self, model: nn.Module) -> None:
        self._sleeper, self._parked = model, Parked()

    def sleep(self) -> int:
        return self._parked.add(self._sleeper.parameters(), local_device())

    def wake(self) -> None:
        self._parked.restore()
