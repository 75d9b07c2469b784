"""Muon's update, scaled to AdamW's size so that both take one learning rate (arXiv 2502.16982)."""

from torch import Tensor, nn

from quartet.models.device import has_bfloat16_units

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def matrices(network: nn.Module) -> list[nn.Parameter]:
    """Returns the layers' matrices, but no embeddings, heads, convolutions or vectors."""
    others: list[nn.Module] = [
        module for module in network.modules() if isinstance(module, nn.Embedding | nn.Conv1d)
    ]
    others += [module for name, module in network.named_children() if name != "model"]
    excluded = {id(parameter) for module in others for parameter in module.parameters()}
    stacks = (p for p in network.parameters() if len(getattr(p, "ds_shape", p.shape)) >= 2)
    return [p for p in stacks if id(p) not in excluded]


def direction(momentum: Tensor) -> Tensor:
    """Returns the momentum with its singular values brought near 1 by Newton-Schulz iteration."""
    rows, columns = momentum.shape[-2:]
    x = momentum.mT if rows > columns else momentum
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if has_bfloat16_units(x.device) else x
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    scaled: Tensor = (x.mT if rows > columns else x).float() * (0.2 * max(rows, columns) ** 0.5)
    return scaled
