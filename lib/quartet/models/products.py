"""Matrix products in the form that each device runs fastest."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from quartet.models import onednn

_VERY_FEW_ROWS, _FEW_ROWS = 64, 384
_LARGE_WEIGHT = 1 << 19
_CONVERTED_BLOCK = 1 << 21
_VECTOR = 8
_ONEDNN = torch.backends.mkldnn.is_available()


def project(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T` for [rows, in] and [out, in], without a gradient, maybe column-major.

    A CPU's BLAS copies the right-hand operand into a packed form on each call. With few rows that
    copy is most of the work, so the weight goes on the left. With very few, oneDNN beats it
    by taking the weight as the image of a 1 x 1 convolution, which it reads in place.
    """
    if x.is_cuda:
        if x.dtype == torch.float32:
            return x @ weight.T
        # Rounded to bfloat16, a logit near 100 would be off by as much as a quarter.
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    if onednn.SUITS_THIS_CPU and x.dtype == torch.float32:
        # oneDNN would copy the left-hand operand, unless it is row-major.
        return (weight @ x.T).T if weight.is_contiguous() else x @ weight.T
    rows = len(x)
    if (
        _ONEDNN
        and rows <= _VERY_FEW_ROWS
        and weight.numel() >= _LARGE_WEIGHT
        and x.dtype == torch.float32
        and weight.is_contiguous()
    ):
        image = weight[None, :, None].permute(0, 3, 1, 2)
        return F.conv2d(image, x[:, :, None, None])[0, :, :, 0]
    if rows > _VECTOR and rows % _VECTOR:
        return (weight @ F.pad(x, (0, 0, 0, -rows % _VECTOR)).T).T[:rows]
    return (weight @ x.T).T


def project_to_float32(x: Tensor, weight: Tensor) -> Tensor:
    """Projects like `project`, with a result that is never rounded to half precision."""
    if x.is_cuda or x.dtype == torch.float32:
        return project(x, weight)
    # A CPU has no kernel for this, so the weight is converted, a block at a time.
    x, rows = x.float(), max(1, _CONVERTED_BLOCK // weight.shape[1])
    product = x.new_empty(len(x), len(weight))
    for columns, block in zip(product.split(rows, dim=1), weight.split(rows), strict=True):
        columns.copy_(project(x, block.float()))
    return product


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if x.ndim != 3 or len(x) != 1 or x.shape[1] > _FEW_ROWS:
        return F.linear(x, weight, bias)
    product = project(x[0], weight)
    return (product if bias is None else product.add_(bias))[None]


def project_in_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Makes a frozen model's linear layers use `project` on short packed rows, and yields each."""
    for layer in model.modules():
        if type(layer) is nn.Linear or type(layer) is Conv1D:
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            layer.forward = partial(_linear, weight, layer.bias)  # type: ignore[method-assign]
            yield layer
