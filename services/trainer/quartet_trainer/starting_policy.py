"""The model as it was loaded, which under LoRA is the reference."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from quartet.models.adapters import adapter_off, can_switch_off
from quartet_trainer.engine import Engine


class StartingPolicy:
    """Switches a new adapter off. Any other gets its first values back, from the host's memory."""

    def __init__(self, network: nn.Module, engine: Engine, *, continues: bool) -> None:
        self._network, self._engine = network, engine
        swaps = continues or not can_switch_off(network)
        self._start = self._read() if swaps else None

    def _read(self) -> list[Tensor]:
        return [shard.to("cpu", copy=True) for shard in self._engine.trained_shards()]

    def _write(self, values: Sequence[Tensor]) -> None:
        for shard, value in zip(self._engine.trained_shards(), values, strict=True):
            shard.copy_(value)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self._start is None:
            with adapter_off(self._network):
                yield
            return
        trained = self._read()
        try:
            self._write(self._start)
            yield
        finally:
            self._write(trained)
