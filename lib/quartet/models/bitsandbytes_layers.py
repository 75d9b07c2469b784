"""The linear layers that bitsandbytes holds in 4 or 8 bits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def _layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the quantized layers, on which transformers notes the class that each replaced."""
    return ((name, m) for name, m in list(model.named_modules()) if hasattr(m, "source_cls"))


def _make_plain(model: PreTrainedModel, name: str, weight: Tensor | None = None) -> None:
    """Replaces a quantized layer by a plain one. By default its weight is on the meta device."""
    old: Any = model.get_submodule(name)
    sizes = old.in_features, old.out_features
    with torch.device("meta"):
        new = Conv1D(*sizes[::-1]) if old.source_cls is Conv1D else nn.Linear(*sizes)
    new.weight = nn.Parameter(new.weight.to(model.dtype) if weight is None else weight)
    new.bias = old.bias
    model.set_submodule(name, new)


def is_packed(weight: Tensor) -> bool:
    """Returns whether the weight holds 4-bit numbers, whatever its dtype."""
    return getattr(weight, "quant_state", None) is not None


def prepare_layers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Makes the quantized layers of a model that has just been loaded safe to train through."""
    for name, layer in _layers(model):
        weight = layer.weight
        if is_packed(weight):
            # Bytes that are stored as floats would be ruined by a change of precision.
            weight.data, weight.quant_storage = weight.data.view(torch.uint8), torch.uint8
            weight.quant_state.dtype = dtype
            # With AVX-512, bitsandbytes would repack the weight for a kernel with no backward pass.
            layer.support_avx512bf16_for_cpu = False
        elif weight.is_floating_point():
            # The checkpoint lists the layers that it leaves plain, but by their names in the class
            # and the release of transformers that saved it.
            _make_plain(model, name, weight.data)


def plain_weight(layer: Any, weight: Any, dtype: torch.dtype) -> Tensor:
    """Returns a parameter of any layer, dequantized if it holds 4-bit numbers."""
    plain: Tensor = weight.data
    if not is_packed(weight):
        return plain
    from bitsandbytes.functional import dequantize_4bit

    weight.quant_state.dtype = dtype
    plain = dequantize_4bit(plain, weight.quant_state)
    return plain.T if layer.source_cls is Conv1D else plain


def make_skeleton_plain(model: PreTrainedModel) -> None:
    """Leaves a model on the meta device as if it had been loaded from plain weights."""
    for name, _ in _layers(model):
        _make_plain(model, name)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
