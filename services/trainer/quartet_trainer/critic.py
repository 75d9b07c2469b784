"""A language model's layers under a small head: a critic, or a reward model of either kind."""

from collections.abc import Callable, Sequence
from typing import Self, cast

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
)

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.models.decoder import Decoder
from quartet.models.loading import load_model
from quartet.models.packing import MicroBatch
from quartet.pretrained import is_a, load_config
from quartet.v1 import trainer_pb2 as pb

# From [targets, outputs] to the summed loss.
CriticLoss = Callable[[Tensor], Tensor]

_STEP_OUTPUTS = ("bad", "good")


def _head_of(model: PreTrainedModel) -> nn.Linear:
    heads = [child for child in model.children() if isinstance(child, nn.Linear)]
    if len(heads) != 1 or hasattr(model.base_model, "pooler"):
        raise InputError(f"{type(model).__name__} is not a causal model with one linear head")
    return heads[0]


class Critic(nn.Module):
    def __init__(self, model: PreTrainedModel, value: nn.Linear) -> None:
        """`value` may be part of `model`."""
        super().__init__()
        self.model = model
        self.decoder = Decoder(cast(PreTrainedModel, model.base_model))
        self.value = value
        self.eval()

    @classmethod
    def load(cls, request: pb.TrainerServiceLoadRequest, device: torch.device) -> Self:
        if request.head == pb.HEAD_VALUE:
            return cls._for_values(request, device)
        if request.head == pb.HEAD_STEPS:
            return cls._classifier(AutoModelForTokenClassification, _STEP_OUTPUTS, request, device)
        return cls._classifier(AutoModelForSequenceClassification, request.outputs, request, device)

    @classmethod
    def _for_values(cls, request: pb.TrainerServiceLoadRequest, device: torch.device) -> Self:
        """From a reward model with its head and offset, or from a language model at zero."""
        spec = request.model
        rewards = is_a(load_config(spec.name), "SequenceClassification")
        kind = AutoModelForSequenceClassification if rewards else AutoModelForCausalLM
        model = load_model(kind, spec, device)
        head = _head_of(model) if rewards else model.get_output_embeddings()
        if rewards and head.out_features != 1:
            raise InputError(f"{spec.name} is not a causal reward model with a single output")
        value = nn.Linear(head.weight.shape[1], 1, device=device, dtype=model.dtype)
        with torch.no_grad():
            # From zero, the first advantages are the returns, with no noise from an untrained head.
            value.weight.copy_(head.weight) if rewards else value.weight.zero_()
            value.bias.fill_(-sum(getattr(model.config, "reward_offsets", ())))
            if rewards and head.bias is not None:
                value.bias.add_(head.bias)
        return cls(cast(PreTrainedModel, model.base_model), value)

    @classmethod
    def _classifier(
        cls,
        kind: type,
        outputs: Sequence[str],
        request: pb.TrainerServiceLoadRequest,
        device: torch.device,
    ) -> Self:
        """A model that already has such a head keeps it."""
        config = load_config(request.model.name)
        has_head = is_a(config, kind.__name__.removeprefix("AutoModelFor"))
        names = list(map(str, (config.id2label or {}).values()))
        if has_head and names != list(outputs) and not len(names) == len(outputs) == 1:
            raise InputError(f"{request.model.name} has the heads {names}, not {list(outputs)}")
        model = load_model(kind, request.model, device, {"id2label": dict(enumerate(outputs))})
        model.config.label2id = {name: index for index, name in enumerate(outputs)}
        head = _head_of(model)
        if not has_head:
            # The same on every rank and device, at the deviation of arXiv 2403.17031.
            random = torch.Generator().manual_seed(request.seed)
            weight = (
                torch.randn(head.weight.shape, generator=random) / (head.in_features + 1) ** 0.5
            )
            with torch.no_grad():
                head.weight.copy_(weight)
                if head.bias is not None:
                    head.bias.zero_()
        return cls(model, head)

    def forward(
        self, batch: Batch, micro: MicroBatch, temperature: float, loss: CriticLoss | None = None
    ) -> tuple[Tensor, ...]:
        """[targets, outputs] at the token before each target and, given a loss, that loss."""
        values = self.value(self.decoder.hidden_states(batch, micro)).float()
        return (values,) if loss is None else (values.detach(), loss(values))
