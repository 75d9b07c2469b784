"""The part of an adapter that replaces some tokens' rows in the embedding and the output layer.

It computes what peft's trainable tokens do, which copy the whole matrix on every pass.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from quartet.errors import InputError

# This suffix on a weight's name marks the rows that replace some of that weight's rows.
ROWS = "_rows"


def check_embedding(model: PreTrainedModel, layer: nn.Module) -> None:
    """Refuses an embedding that does more than look rows up and scale them."""
    if type(layer).forward is not nn.Embedding.forward and not hasattr(layer, "embed_scale"):
        raise _unsupported(model)


def _unsupported(model: PreTrainedModel) -> InputError:
    return InputError(
        f"an adapter cannot train tokens of a {type(model).__name__}; train the whole model, or "
        "set model.lora_tokens = [] and leave the embedding out of model.lora_targets"
    )


def add_token_rows(model: PreTrainedModel, tokens: Mapping[str, Sequence[int]]) -> None:
    """Adds trainable copies of the named weights' rows.

    Tied layers share them, and `OutputHead` applies the output layer's.
    """
    shared: dict[Tensor, nn.Parameter] = {}
    for name, ids in tokens.items():
        layer: Any = model.get_submodule(name.removesuffix(".weight"))
        weight = layer.weight
        if type(weight) is not nn.Parameter:
            raise _unsupported(model)
        if ids[-1] >= len(weight):
            raise InputError("an adapter's tokens must be in the vocabulary, and in rising order")
        layer.weight_rows = shared.setdefault(weight, nn.Parameter(weight.detach()[list(ids)]))
        layer._disable_adapters = False
        row_ids = torch.tensor(ids, device="cpu" if weight.is_meta else weight.device)
        layer.register_buffer("row_ids", row_ids, persistent=False)
        if layer is not model.get_output_embeddings():
            check_embedding(model, layer)
            layer.forward = partial(_embed, layer, layer.forward)


def _embed(layer: Any, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    base = forward(ids)
    if layer._disable_adapters:
        return base
    index = torch.searchsorted(layer.row_ids, ids.contiguous()).clamp_(max=len(layer.row_ids) - 1)
    rows, scale = F.embedding(index, layer.weight_rows), getattr(layer, "embed_scale", 1)
    rows = rows * (scale.to(layer.weight.dtype) if isinstance(scale, Tensor) else scale)
    return torch.where((layer.row_ids[index] == ids)[..., None], rows, base)
