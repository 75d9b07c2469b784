"""The part of an adapter that replaces some tokens' rows in the embedding and the output layer.

It computes what peft's trainable tokens do, which copy the whole matrix on every pass.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from quartet.errors import InputError
from quartet.models.new_tokens import token_layers

# This suffix on a weight's name marks the rows that replace some of that weight's rows.
ROWS = "_rows"


def add_token_rows(model: PreTrainedModel, tokens: Sequence[int]) -> None:
    """Adds trainable copies of rows. Tied layers share them; `OutputHead` applies the output's."""
    layers, embedding = token_layers(model), model.get_input_embeddings()
    if list(tokens) != sorted(set(tokens)) or tokens[-1] >= len(layers[0].weight):
        raise InputError("an adapter's tokens must be in the vocabulary, and in rising order")
    plain = type(embedding).forward is nn.Embedding.forward or hasattr(embedding, "embed_scale")
    if not plain or any(type(layer.weight) is not nn.Parameter for layer in layers):
        raise InputError(
            f"an adapter cannot train tokens of a {type(model).__name__}; train the whole model, "
            "or set model.lora_tokens = []"
        )
    rows = {layer.weight: nn.Parameter(layer.weight.detach()[list(tokens)]) for layer in layers}
    for layer in layers:
        layer.weight_rows, layer._disable_adapters = rows[layer.weight], False
        ids = torch.tensor(tokens, device="cpu" if layer.weight.is_meta else layer.weight.device)
        layer.register_buffer("row_ids", ids, persistent=False)
    embedding.forward = partial(_embed, embedding, embedding.forward)


def _embed(layer: Any, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    base = forward(ids)
    if layer._disable_adapters:
        return base
    index = torch.searchsorted(layer.row_ids, ids.contiguous()).clamp_(max=len(layer.row_ids) - 1)
    rows, scale = F.embedding(index, layer.weight_rows), getattr(layer, "embed_scale", 1)
    rows = rows * (scale.to(layer.weight.dtype) if isinstance(scale, Tensor) else scale)
    return torch.where((layer.row_ids[index] == ids)[..., None], rows, base)
