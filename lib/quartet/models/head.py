"""The output layer, a chunk of tokens at a time.

The sampler, the reference and the trainer all get their logits here. The gradient is formed in the
same pass as the loss, so logits are neither kept for the backward pass nor computed twice.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quartet.models.products import project

# The summed loss of the targets in a slice, given their log-probabilities.
ChunkLoss = Callable[[slice, Tensor], Tensor]

_CHUNK_LOGITS = {"cpu": 3 << 24, "cuda": 1 << 28}
_CACHED_LOGITS = 1 << 18  # few enough to stay in a CPU's cache between passes


class OutputHead(nn.Module):
    """It holds the model's own parameters, so that ZeRO-3 gathers them once per micro-batch."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        layer = model.get_output_embeddings()
        config = model.config.get_text_config()
        self.weight: nn.Parameter = layer.weight
        self.bias: nn.Parameter | None = layer.bias
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)
        self.scale: float = getattr(config, "logit_scale", None) or 1.0
        self.scale /= getattr(config, "logits_scaling", None) or 1.0

    def chunks(self, tokens: int) -> Iterator[slice]:
        most = max(1, _CHUNK_LOGITS[self.weight.device.type] // len(self.weight))
        size = -(-tokens // -(-tokens // most))
        return (slice(start, start + size) for start in range(0, tokens, size))

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """float32[tokens, vocabulary], before temperature."""
        logits = project(hidden, self.weight).float()
        if self.bias is not None:
            logits += self.bias
        if self.scale != 1:
            logits *= self.scale
        if self.softcap:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        parts = []
        for chunk in self.chunks(len(hidden)):
            shifted = shift(self.logits(hidden[chunk]), temperature)
            chosen = shifted.gather(1, targets[chunk, None])[:, 0]
            parts.append(chosen - shifted.exp_().sum(1).log())
            del shifted
        return torch.cat(parts)

    def forward(
        self, hidden: Tensor, targets: Tensor, temperature: float, loss: ChunkLoss | None = None
    ) -> tuple[Tensor, ...]:
        """Log-probabilities; given a loss, also entropies and the loss. Only it has a gradient."""
        if loss is None:
            return (self.logprobs(hidden, targets, temperature),)
        outputs: tuple[Tensor, ...] = _FusedLoss.apply(  # type: ignore[no-untyped-call]
            hidden, self.weight, self.bias, self, targets, temperature, loss
        )
        return outputs


def _row_maxima(logits: Tensor) -> Tensor:
    if logits.stride(1) == 1 or not len(logits) < 64 <= logits.shape[1]:
        return logits.amax(1)
    # torch reduces a narrow column-major matrix slowly. Folded, it is wide enough for its vectors.
    columns, folded = logits.T, logits.shape[1] // 64 * 64
    partial = columns[:folded].reshape(folded // 64, -1).amax(0).view(64, -1)
    return torch.cat([partial, columns[folded:]]).amax(0)


def shift(logits: Tensor, temperature: float) -> Tensor:
    """Apply the temperature in place, leaving each row's largest logit at 0."""
    logits -= _row_maxima(logits)[:, None]
    return logits if temperature == 1 else logits.div_(temperature)


def _exponentiate(shifted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """exp(z) in place of z, and each row's sums of exp(z) and of z exp(z)."""
    norm, moment = shifted.new_zeros((2, len(shifted)))
    width = shifted.shape[1] if shifted.is_cuda else max(1, _CACHED_LOGITS // len(shifted))
    for block in shifted.split(width, dim=1):
        terms = block.clone()
        norm += block.exp_().sum(1)
        moment += terms.mul_(block).sum(1)
    return shifted, norm, moment


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: OutputHead,
        targets: Tensor,
        temperature: float,
        loss: ChunkLoss,
    ) -> tuple[Tensor, Tensor, Tensor]:
        logprobs, entropy = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
        total = logprobs.new_zeros(())
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.empty_like(weight)
        grad_bias = None if bias is None else torch.zeros_like(bias)
        for chunk in head.chunks(len(hidden)):
            ids = targets[chunk, None]
            logits = head.logits(hidden[chunk])
            cap_slope = 1 - (logits / head.softcap).square_() if head.softcap else None
            chosen = shift(logits, temperature).gather(1, ids)[:, 0]
            mass, norm, moment = _exponentiate(logits)
            logprobs[chunk] = chosen - norm.log()
            entropy[chunk] = norm.log() - moment / norm
            del logits

            with torch.enable_grad():
                leaf = logprobs[chunk].clone().requires_grad_()
                value = loss(chunk, leaf)
                (slope,) = torch.autograd.grad(value, leaf)
            total += value.detach()

            # d logp / d logits is onehot - softmax, or -(mass - norm * onehot) / norm. The factor
            # per token goes on the small operand of each product, which saves a pass over `mass`.
            mass.scatter_add_(1, ids, -norm[:, None])
            if cap_slope is not None:
                mass *= cap_slope
            factor = (-slope / norm * (head.scale / temperature))[:, None]
            mass = mass.to(weight.dtype)
            grad_hidden[chunk] = (mass @ weight) * factor
            scaled = (hidden[chunk] * factor).to(weight.dtype)
            grad_weight.addmm_(mass.T, scaled, beta=1 if chunk.start else 0)
            if grad_bias is not None:
                grad_bias += mass.T @ factor[:, 0].to(weight.dtype)
            del mass
        ctx.gradients = [grad_hidden, grad_weight, grad_bias]
        ctx.mark_non_differentiable(logprobs, entropy)
        return logprobs, entropy, total

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up the references lets autograd take these tensors instead of copying them.
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if grad is None else grad.mul_(grad_outputs[2]) for grad in gradients]
        return *scaled, None, None, None, None
