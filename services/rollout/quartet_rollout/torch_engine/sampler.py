"""Drawing the next tokens."""

import torch
from torch import Tensor

from quartet.models.head import shift
from quartet_rollout.engine import Truncation

_BLOCK = 256


def draw(logits: Tensor, temperature: float, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns tokens and log-probabilities, by inverting each row's CDF at a float64 in [0, 1).

    `logits` is float32[rows, vocabulary], and is overwritten.
    """
    mass = shift(logits, temperature or 1.0).exp_()
    # Picking a block and then a token in it spares a running sum over the whole vocabulary.
    whole = mass.shape[1] // _BLOCK * _BLOCK
    blocks = mass.T[:whole].unflatten(0, (whole // _BLOCK, _BLOCK)).sum(1).T
    blocks = torch.cat([blocks, mass[:, whole:].sum(1, keepdim=True)], dim=1)
    if temperature == 0:
        tokens = mass.argmax(1, keepdim=True)
    else:
        block, rest = _invert(blocks, uniforms[:, None])
        columns = block * _BLOCK + torch.arange(_BLOCK, device=mass.device)
        inside = mass.gather(1, columns.clamp(max=mass.shape[1] - 1)) * (columns < mass.shape[1])
        tokens = columns.gather(1, _invert(inside, rest)[0]).clamp_(max=mass.shape[1] - 1)
    return tokens[:, 0], (mass.gather(1, tokens)[:, 0] / blocks.sum(1)).log()


def draw_truncated(
    logits: Tensor, temperature: float, uniforms: Tensor, truncation: Truncation
) -> tuple[Tensor, Tensor, list[list[int]]]:
    """Draws like `draw` from the tokens that top-k and top-p keep, and also returns those."""
    top_k = min(truncation.top_k, logits.shape[1]) if temperature else 1
    values, ids = logits.topk(top_k)
    probabilities = (values / (temperature or 1.0)).softmax(1)
    keep = probabilities.cumsum(1) - probabilities < truncation.top_p
    keep |= truncation.top_p == 1
    choices, logprobs = draw(values.masked_fill(~keep, -torch.inf), temperature, uniforms)
    kept = [row[:count] for row, count in zip(ids.tolist(), keep.sum(1).tolist(), strict=True)]
    return ids.gather(1, choices[:, None])[:, 0], logprobs, kept


def _invert(mass: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the bin that each uniform falls in, and its offset there, again in [0, 1)."""
    mass = mass.double().contiguous()
    ends = mass.cumsum(1)
    points = uniforms.clamp(0, 1 - 1e-12) * ends[:, -1:]
    bins = torch.searchsorted(ends, points, right=True).clamp_(max=mass.shape[1] - 1)
    return bins, 1 - (ends.gather(1, bins) - points) / mass.gather(1, bins)
