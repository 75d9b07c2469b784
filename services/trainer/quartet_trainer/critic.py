"""A language model's layers under a value head."""

from collections.abc import Callable
from typing import Self, cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.models.decoder import Decoder
from quartet.models.loading import load_model
from quartet.models.packing import MicroBatch
from quartet.pretrained import load_config
from quartet.v1 import types_pb2

CriticLoss = Callable[[Tensor], Tensor]


class Critic(nn.Module):
    def __init__(self, model: PreTrainedModel, value: nn.Linear) -> None:
        super().__init__()
        self.model = cast(PreTrainedModel, model.base_model)
        self.decoder = Decoder(self.model)
        self.value = value
        self.eval()

    @classmethod
    def load(cls, spec: types_pb2.ModelSpec, device: torch.device) -> Self:
        """From a reward model with its head, or from a language model with a new one."""
        kinds = load_config(spec.name).architectures or ()
        if any(kind.endswith("ForSequenceClassification") for kind in kinds):
            model = load_model(AutoModelForSequenceClassification, spec, device)
            score = getattr(model, "score", None)
            if not isinstance(score, nn.Linear) or score.out_features != 1:
                raise InputError(f"{spec.name} is not a causal reward model with a single output")
            return cls(model, score)
        model = load_model(AutoModelForCausalLM, spec, device)
        width = model.get_output_embeddings().weight.shape[1]
        value = nn.Linear(width, 1, device=device, dtype=model.dtype)
        # From zero, the first advantages are the returns, with no noise from an untrained head.
        nn.init.zeros_(value.weight)
        nn.init.zeros_(value.bias)
        return cls(model, value)

    def forward(
        self, batch: Batch, micro: MicroBatch, temperature: float, loss: CriticLoss | None = None
    ) -> tuple[Tensor]:
        """The value of the state before each target or, given a loss, that loss."""
        values = self.value(self.decoder.hidden_states(batch, micro))[:, 0].float()
        return (values if loss is None else loss(values),)
