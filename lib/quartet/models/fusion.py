"""Fused forms of a model's norms, gated activations and rotary embedding, for a GPU.

transformers writes each as a chain of operations that all read and write the whole tensor. A
module is replaced only if a small copy of it computes the same as the replacement, so a model with
a variant of its own keeps that.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from quartet.models.compilation import compiled

_TRIAL_WIDTH = 8
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def _epsilon(norm: Any) -> float:
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, _epsilon(norm))


def _offset_rms_norm(norm: Any, x: Tensor) -> Tensor:
    """Computes Gemma's and Qwen3.5's norm. In 16 bits, adding 1 would round small weights away."""
    return F.rms_norm(x.float(), x.shape[-1:], 1 + norm.weight.float(), _epsilon(norm)).to(x.dtype)


@compiled
def _gate(gate: Tensor, up: Tensor, activation: nn.Module) -> Tensor:
    # Calling the module itself would run ZeRO-3's hooks.
    activated: Tensor = activation.forward(gate)
    return activated * up


def _gated_feed_forward(block: Any, x: Tensor) -> Any:
    return block.down_proj(_gate(block.gate_proj(x), block.up_proj(x), block.act_fn))


def _replacements(module: nn.Module) -> list[Callable[[Any, Tensor], Tensor]]:
    if len(inspect.signature(module.forward).parameters) != 1:
        return []
    weights = [name for name, _ in module.named_parameters(recurse=False)]
    children = dict(module.named_children())
    if type(module).__name__.endswith("RMSNorm") and weights == ["weight"] and not children:
        return [_rms_norm, _offset_rms_norm]
    if children.keys() == {*_PROJECTIONS, "act_fn"} and not weights:
        return [_gated_feed_forward]
    return []


@torch.no_grad()
def _computes_the_same(module: nn.Module, replacement: Callable[[Any, Tensor], Tensor]) -> bool:
    """Compares on a small copy with new weights, as the module's may be sharded or quantized."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    small: Any = copy.copy(module)
    small._parameters = {name: random(_TRIAL_WIDTH) for name in module._parameters}
    small._modules = module._modules | {
        name: partial(F.linear, weight=random(_TRIAL_WIDTH, _TRIAL_WIDTH))
        for name in _PROJECTIONS
        if name in module._modules
    }
    # The small rows show a norm's epsilon, and the large ones any clamp.
    x = random(1, 7, _TRIAL_WIDTH) * torch.logspace(-3, 3, 7)[:, None]
    try:
        return torch.allclose(replacement(small, x), small.forward(x), rtol=1e-4, atol=1e-6)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


def fuse_layers(model: nn.Module) -> None:
    """Fuses layers in place. The model's parameters and their names stay as they are."""
    for module in model.modules():
        if "forward" in vars(module):
            continue
        for replacement in _replacements(module):
            if _computes_the_same(module, replacement):
                module.forward = partial(replacement, module)
                break
    for source in {sys.modules[type(module).__module__] for module in model.modules()}:
        # Attention layers look this function up in their file, so it is replaced there, once.
        rotate = getattr(source, "apply_rotary_pos_emb", None)
        if rotate and not hasattr(source, "_rotary_is_compiled"):
            vars(source).update(apply_rotary_pos_emb=compiled(rotate), _rotary_is_compiled=True)
