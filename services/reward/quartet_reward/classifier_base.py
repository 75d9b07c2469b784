"""What the scorers that run a classifier share: loading it, and running it on padded batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quartet.chat.scored_text import ScoredText
from quartet.models.adapters import load_adapted
from quartet.models.bidirectional import padded_logits
from quartet.models.decoder import default_token_budget
from quartet.models.device import local_device
from quartet.pretrained import context_length, load_tokenizer
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2, types_pb2
from quartet_reward.frozen import Frozen
from quartet_reward.scorer import Failure, Score

_CPU_TOKENS = 768


def _inputs_to_float32(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
        for value in inputs
    )


class Classifier(Frozen, ABC):
    """Holds a model whose base computes in the precision of `spec`, and whose head in float32.

    Between 4 and 8, bfloat16 numbers are 0.03 apart, so close responses would get equal scores.
    """

    def __init__(self, auto_class: Any, spec: types_pb2.ModelSpec, worker: Worker) -> None:
        self._worker = worker
        self._model = load_adapted(auto_class, spec, local_device(), spread=True)
        for module in self._model.children():
            if module is not self._model.base_model:
                module.float().register_forward_pre_hook(_inputs_to_float32)
        super().__init__(self._model)
        self._tokenizer = load_tokenizer(spec.name)
        self._text = ScoredText(self._tokenizer)
        self._limit = context_length(self._model.config) or 1 << 30

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await self._worker.run(self._score, samples)

    @abstractmethod
    def _score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]: ...

    def _batches(self, lengths: Mapping[int, int]) -> Iterator[list[int]]:
        """Yields batches of rows of similar length. A CPU gets smaller batches, which pad less."""
        device = self._model.device
        budget = default_token_budget(device) if device.type == "cuda" else _CPU_TOKENS
        rows = sorted(lengths, key=lambda row: -lengths[row])
        while rows:
            count = max(1, budget // lengths[rows[0]])
            yield rows[:count]
            rows = rows[count:]

    @torch.no_grad()
    def _logits(self, rows: Sequence[list[int]], filler: int) -> Any:
        """Runs the rows padded, since the model's attention may be bidirectional."""
        return padded_logits(self._model, rows, filler)
