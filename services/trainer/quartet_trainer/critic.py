"""A language model's layers under a value head."""

from typing import Self, cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from quartet.batch import Batch
from quartet.models.decoder import Decoder
from quartet.models.head import ChunkLoss
from quartet.models.loading import load_model
from quartet.models.packing import MicroBatch
from quartet.v1 import types_pb2


class Critic(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = cast(PreTrainedModel, model.base_model)
        self.decoder = Decoder(self.model)
        width = model.get_output_embeddings().weight.shape[1]
        self.value = nn.Linear(width, 1, device=model.device, dtype=model.dtype)
        # From zero, the first advantages are the returns, with no noise from an untrained head.
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        self.eval()

    @classmethod
    def load(cls, spec: types_pb2.ModelSpec, device: torch.device) -> Self:
        return cls(load_model(AutoModelForCausalLM, spec, device))

    def forward(
        self, batch: Batch, micro: MicroBatch, temperature: float, loss: ChunkLoss | None = None
    ) -> tuple[Tensor, ...]:
        """The value of the state before each target and, given a loss, that loss."""
        values = self.value(self.decoder.hidden_states(batch, micro))[:, 0].float()
        return (values,) if loss is None else (values.detach(), loss(slice(None), values))
