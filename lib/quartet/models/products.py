"""Matrix products in the form that each device runs fastest."""

import torch
from torch import Tensor

_ONEDNN_ROWS = 64


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` without a gradient, for [rows, in] and [out, in]. It may be column-major.

    A CPU's BLAS copies the right-hand operand into a packed form on each call. With few rows that
    copy is most of the work, so the weight goes on the left. With very few, oneDNN beats it.
    """
    if x.is_cuda:
        return x @ weight.T
    if len(x) <= _ONEDNN_ROWS and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        product: Tensor = torch.ops.mkldnn._linear_pointwise(weight, x, None, "none", [], "")
        return product.T
    return (weight @ x.T).T
