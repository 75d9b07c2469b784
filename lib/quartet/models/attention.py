"""Quartet's entry in transformers' attention interface.

A model that uses it takes all tokens as one row, and a `Layout` decides which attends to which.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from quartet.attention_limits import GATED_DELTA_LAYER
from quartet.models.gated_delta import Recurrence

IMPLEMENTATION = "quartet"
# Fused kernels want the sizes of heads and masks to be multiples of this.
_ALIGNMENT = 8


@dataclass(frozen=True)
class LayerRules:
    scale: float
    window: int | None  # A token attends to this many tokens, itself included.
    softcap: float | None
    # Each head has a score that joins its softmax, and whose share of the weight goes to no value.
    sinks: Tensor | None = None


class Layout(Protocol):
    def attend(
        self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules
    ) -> Tensor:
        """All tensors are [tokens, heads, head size]; `k` and `v` may have fewer heads."""


def run_layers(
    model: PreTrainedModel,
    ids: Tensor,
    positions: Tensor,
    layout: Layout,
    recurrence: Recurrence | None,
    **images: Tensor,
) -> Tensor:
    """Returns [tokens, hidden] final states, for `ids` [tokens] and `positions` [axes?, tokens].

    A model has a `recurrence` if it has gated-delta layers.
    """
    # Without a mask, transformers would read the positions to work out a packing of its own.
    options: dict[str, Any] = {"attention_mask": torch.ones_like(ids[None], dtype=torch.bool)}
    if recurrence is not None:
        # To make these masks itself, the model would wait for the device.
        masks = {"full_attention": _Window(None), GATED_DELTA_LAYER: None}
        options = {"attention_mask": masks, "quartet_recurrence": recurrence}
    output = model.base_model(
        input_ids=ids[None],
        position_ids=positions.squeeze(0)[..., None, :] if positions.ndim > 1 else positions[None],
        use_cache=False,
        quartet_layout=layout,
        **options,
        **images,
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    mask = torch.zeros_like(visible, dtype=dtype)
    return mask.masked_fill_(~visible, torch.finfo(dtype).min)


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, rules: LayerRules) -> Tensor:
    """The mask is [batch, 1, queries, keys]; the rest are [batch, heads, length, head size].

    Here sinks may also be [heads, queries].
    """
    if rules.sinks is not None:
        return _attention_with_sinks(q, k, v, mask, rules.sinks, replace(rules, sinks=None))
    repeats = q.shape[1] // k.shape[1]
    if rules.softcap is None:
        return F.scaled_dot_product_attention(
            q, k, v, mask, scale=rules.scale, enable_gqa=repeats > 1
        )
    scores = torch.unflatten(q, 1, (-1, repeats)) @ k[:, :, None].mT * (rules.scale / rules.softcap)
    scores = scores.tanh() * rules.softcap + mask[:, None]
    return (scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v[:, :, None]).flatten(1, 2)


def _attention_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor, rules: LayerRules
) -> Tensor:
    """The sink becomes one more key, with a value of zero, so that a fused kernel still serves.

    That key lies along a new axis of the head, on which each query has its sink's score.
    """
    size, keys = q.shape[-1], k.shape[2]
    q = F.pad(q, (0, _ALIGNMENT))
    k, v = (F.pad(tensor, (0, _ALIGNMENT, 0, _ALIGNMENT)) for tensor in (k, v))
    mask = F.pad(mask, (0, _ALIGNMENT), value=torch.finfo(mask.dtype).min)
    q[..., size] = sinks.view(len(sinks), -1) / rules.scale
    k[:, :, keys, size].fill_(1)
    mask[..., keys].zero_()
    return masked_attention(q, k, v, mask, rules)[..., :-_ALIGNMENT]


@dataclass(frozen=True)
class _Window:
    size: int | None

    def __getitem__(self, queries: object) -> "_Window":
        """Gemma 4 cuts its masks to the queries that it needs, which here are all."""
        return self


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
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("position_bias") is not None:
        raise NotImplementedError("attention with position_bias")
    if s_aux is not None and softcap is not None:
        raise NotImplementedError("attention with both sinks and capped scores")
    # A copy, since ZeRO-3 may have taken the parameter away by the time a block is recomputed.
    sinks = None if s_aux is None else s_aux.to(torch.float32, copy=True)
    rules = LayerRules(scaling or query.shape[-1] ** -0.5, attention_mask.size, softcap, sinks)
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return quartet_layout.attend(module, q, k, v, rules)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
