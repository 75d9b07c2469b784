"""A causal language model, as the log-probabilities of a micro-batch's targets."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quartet.batch import Batch, offsets_of
from quartet.errors import InputError
from quartet.models.adapters import load_adapted
from quartet.models.decoder import Decoder, agree
from quartet.models.device import to_device
from quartet.models.head import HeadLoss, OutputHead, TargetTokens
from quartet.models.loading import text_part
from quartet.models.packing import MicroBatch, target_index
from quartet.models.products import project_in_layers
from quartet.models.vision_inputs import VisionInputs, language_model_class
from quartet.v1 import types_pb2


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel, vision_inputs: VisionInputs | None = None) -> None:
        super().__init__()
        self.model = model
        self.head = OutputHead(model)
        self._check_head()
        self.decoder = Decoder(model, vision_inputs)
        self.eval()

    @classmethod
    def load(cls, spec: types_pb2.ModelSpec, device: torch.device, *, spread: bool = False) -> Self:
        model = load_adapted(language_model_class(spec), spec, device, spread=spread)
        return cls(model, VisionInputs.of(model, spec))

    def freeze(self) -> Self:
        """Prepares the model for inference only, which a CPU can do faster."""
        self.requires_grad_(False)
        if self.decoder.packs and self.model.device.type == "cpu":
            layers = list(project_in_layers(text_part(self.model)))
            try:
                self.decoder.probe()
            except RuntimeError:
                # The model views a layer's output in a way that needs it row-major.
                for layer in layers:
                    del layer.forward
        return self

    @torch.no_grad()
    def _check_head(self) -> None:
        ids = torch.arange(1, 5, device=self.model.device)[None]
        expected = self.model(input_ids=ids, use_cache=False).logits[0]
        hidden = self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state[0]
        device = self.head.weight.device
        if hidden.shape[1] != self.head.weight.shape[1] or not agree(
            self.head.logits(hidden.to(device)), expected.to(device, self.head.weight.dtype)
        ):
            raise InputError(
                f"{type(self.model).__name__} is not supported: its logits are not a linear, "
                "scaled or soft-capped function of its last hidden state"
            )

    def hidden_states(self, batch: Batch, micro: MicroBatch) -> Tensor:
        """Returns hidden states on the head's device, which may not be the last layer's."""
        return self.decoder.hidden_states(batch, micro).to(self.head.weight.device)

    def forward(
        self, batch: Batch, micro: MicroBatch, temperature: float, loss: HeadLoss | None = None
    ) -> tuple[Tensor, ...]:
        """Returns what `OutputHead` does, for the targets in the order of `target_index`."""
        hidden = self.hidden_states(batch, micro)
        targets = _target_tokens(batch, micro, hidden.device)
        outputs: tuple[Tensor, ...] = self.head(hidden, targets, temperature, loss)
        return outputs


def _target_tokens(batch: Batch, micro: MicroBatch, device: torch.device) -> TargetTokens:
    sequences = [sequence for tree in micro for sequence in tree.sequences]
    spans = map(batch.span, sequences)
    arrays: dict[str, np.ndarray] = {
        "ids": np.concatenate([batch.token_ids[span][batch.mask[span]] for span in spans])
    }
    if batch.kept_ids is not None and batch.kept_counts is not None:
        bounds = batch.kept_offsets[batch.target_offsets]
        arrays["kept_ids"] = np.concatenate(
            [batch.kept_ids[bounds[s] : bounds[s + 1]] for s in sequences]
        )
        arrays["kept_offsets"] = offsets_of(batch.kept_counts[target_index(batch, micro)])
    if batch.teacher_ids is not None:
        by_target = batch.teacher_ids.reshape(batch.targets, -1)
        arrays["watched_ids"] = by_target[target_index(batch, micro)]
    tensors = {name: to_device(array, device, torch.long) for name, array in arrays.items()}
    return TargetTokens(**tensors)
