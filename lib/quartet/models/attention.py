"""Quartet's entry in transformers' attention interface.

A model that uses it takes all tokens as one row, and a `Layout` decides which attends to which.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

IMPLEMENTATION = "quartet"


@dataclass(frozen=True)
class LayerRules:
    scale: float
    window: int | None  # a token sees this many tokens, itself included
    softcap: float | None


class Layout(Protocol):
    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Tensor:
        """All tensors are [tokens, heads, head size]; `k` and `v` may have fewer heads."""


def run_layers(
    model: PreTrainedModel, ids: Tensor, positions: Tensor, layout: Layout, **images: Tensor
) -> Tensor:
    """Final hidden states, [tokens, hidden], for `ids` [tokens] and `positions` [axes?, tokens]."""
    output = model.base_model(
        input_ids=ids[None],
        position_ids=positions.squeeze(0)[..., None, :] if positions.ndim > 1 else positions[None],
        # Without a mask, transformers would read the positions to work out a packing of its own.
        attention_mask=torch.ones_like(ids[None], dtype=torch.bool),
        use_cache=False,
        quartet_layout=layout,
        **images,
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    mask = torch.zeros_like(visible, dtype=dtype)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rules: LayerRules) -> Tensor:
    """The mask is [batch, 1, queries, keys]; the rest are [batch, heads, length, head size]."""
    repeats = q.shape[1] // k.shape[1]
    if rules.softcap is None:
        return F.scaled_dot_product_attention(
            q, k, v, mask, scale=rules.scale, enable_gqa=repeats > 1
        )
    scores = torch.unflatten(q, 1, (-1, repeats)) @ k[:, :, None].mT * (rules.scale / rules.softcap)
    scores = scores.tanh() * rules.softcap + mask[:, None]
    return (scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v[:, :, None]).flatten(1, 2)


@dataclass(frozen=True)
class _Window:
    size: int | None


def _mask(*, local_size: int | None = None, **_: Any) -> _Window:
    # Not every model tells the attention function its window, but each picks a mask per layer.
    return _Window(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    *,
    quartet_layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for unsupported in ("s_aux", "position_bias"):
        if options.get(unsupported) is not None:
            raise NotImplementedError(f"attention with {unsupported}")
    rules = LayerRules(scaling or query.shape[-1] ** -0.5, attention_mask.size, softcap)
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return quartet_layout.attend(module, q, k, v, rules)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
