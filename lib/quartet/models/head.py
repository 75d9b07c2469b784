"""The output layer, a chunk of tokens at a time.

The sampler, the reference and the trainer all get their logits here. The gradient is formed in the
same pass as the loss, so logits are neither kept for the backward pass nor computed twice.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quartet.models.compilation import compiled
from quartet.models.products import project_to_float32


@dataclass(frozen=True)
class TargetTokens:
    """Holds token ids [targets] and, under top-k or top-p, the tokens kept at each position."""

    ids: Tensor
    kept_ids: Tensor | None = None
    kept_offsets: Tensor | None = None  # [targets + 1]
    watched_ids: Tensor | None = None  # The loss also reads these [targets, K] tokens.

    def kept(self, chunk: slice) -> tuple[Tensor, Tensor] | None:
        """Returns the rows and columns of the kept tokens in a chunk's logits."""
        if self.kept_ids is None or self.kept_offsets is None:
            return None
        offsets = self.kept_offsets[chunk.start : chunk.stop + 1]
        return torch.repeat_interleave(offsets.diff()), self.kept_ids[offsets[0] : offsets[-1]]


class TokenStats(NamedTuple):
    """Each tensor is float32[targets]."""

    logprobs: Tensor  # These are normalised over the kept tokens, if there are any.
    full_logprobs: Tensor  # These are normalised over the whole vocabulary.
    entropy: Tensor
    watched: Tensor  # These are the full log-probabilities of `watched_ids`; K is usually 0.


@dataclass(frozen=True)
class HeadLoss:
    """`of` returns the summed loss of the targets in a slice."""

    of: Callable[[slice, TokenStats], Tensor]
    # If a token's loss depends on others, it is taken once for all, which may cost a further pass.
    tokenwise: bool = True
    # The gradient is formed at this multiple of its size, or float16 would round it to zero.
    scale: float = 1.0


_CHUNK_LOGITS = {"cpu": 3 << 24, "cuda": 1 << 28}
_CACHED_LOGITS = 1 << 18  # This many stay in a CPU's cache between passes.


class OutputHead(nn.Module):
    """Shares the model's output parameters, so that ZeRO-3 gathers them once per micro-batch."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        layer = model.get_output_embeddings()
        config = model.config.get_text_config()
        self.weight: nn.Parameter = layer.weight
        self.bias: nn.Parameter | None = layer.bias
        # An adapter's rows replace the weight's rows for the tokens `row_ids`.
        self.weight_rows: nn.Parameter | None = getattr(layer, "weight_rows", None)
        self.row_ids: Tensor
        self.register_buffer("row_ids", getattr(layer, "row_ids", None), persistent=False)
        self._disable_adapters = False
        # An adapter may also add a multiple of `weight_up @ weight_down` to the weight.
        self.weight_down: nn.Parameter | None = getattr(layer, "weight_down", None)
        self.weight_up: nn.Parameter | None = getattr(layer, "weight_up", None)
        self._change_scale: float = getattr(layer, "change_scale", 1.0)
        self._dropout: nn.Module = getattr(layer, "change_dropout", nn.Identity())
        self.softcap: float | None = getattr(config, "final_logit_softcapping", None)
        self.scale: float = getattr(config, "logit_scale", None) or 1.0
        self.scale *= getattr(config, "lm_head_multiplier", 1.0)
        self.scale /= getattr(config, "logits_scaling", None) or 1.0

    @property
    def rows(self) -> Tensor | None:
        return None if self._disable_adapters else self.weight_rows

    def chunks(self, tokens: int, share: float = 1) -> Iterator[slice]:
        limit = max(1, int(share * _CHUNK_LOGITS[self.weight.device.type]) // len(self.weight))
        size = -(-tokens // -(-tokens // limit))
        return (slice(start, start + size) for start in range(0, tokens, size))

    def _inner(self, hidden: Tensor) -> Tensor | None:
        """Returns the input of the adapter's `weight_up`, if it has one."""
        if self.weight_down is None:
            return None
        return nn.functional.linear(self._dropout(hidden), self.weight_down) * self._change_scale

    @torch.no_grad()
    def logits(self, hidden: Tensor, inner: Tensor | None = None) -> Tensor:
        """Returns float32[tokens, vocabulary], before temperature."""
        # Mamba's last hidden state is in float32, whatever its weights are.
        hidden = hidden.to(self.weight.dtype)
        logits = project_to_float32(hidden, self.weight)
        inner = self._inner(hidden) if inner is None else inner
        if inner is not None and self.weight_up is not None:
            logits.addmm_(inner.float(), self.weight_up.float().T)
        if self.rows is not None:
            logits.index_copy_(1, self.row_ids, project_to_float32(hidden, self.rows))
        if self.bias is not None:
            logits += self.bias
        if self.scale != 1:
            logits *= self.scale
        if self.softcap:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    @torch.no_grad()
    def logprobs(self, hidden: Tensor, targets: TargetTokens, temperature: float) -> Tensor:
        parts = []
        # Larger chunks pay only for the weight's gradient, and leave holes in a CPU's heap.
        for chunk in self.chunks(len(hidden), 1 if hidden.is_cuda else 1 / 3):
            shifted = shift(self.logits(hidden[chunk]), temperature)
            chosen = shifted.gather(1, targets.ids[chunk, None])[:, 0]
            if (kept := targets.kept(chunk)) is None:
                norm = shifted.exp_().sum(1).log()
            else:
                norm = _log_sum_exp_by_row(shifted[kept], kept[0], len(shifted))
            parts.append(chosen - norm)
            del shifted
        return torch.cat(parts)

    @torch.no_grad()
    def top_k(self, hidden: Tensor, count: int, among: int) -> tuple[Tensor, Tensor]:
        """Returns log-probabilities and ids, [tokens, count], of the top tokens below `among`."""
        parts = [
            self.logits(hidden[chunk]).log_softmax(1)[:, :among].topk(count)
            for chunk in self.chunks(len(hidden))
        ]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])

    def forward(
        self,
        hidden: Tensor,
        targets: TargetTokens,
        temperature: float,
        loss: HeadLoss | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns log-probabilities or, given a loss, `TokenStats` and the differentiable loss."""
        hidden = hidden.to(self.weight.dtype)
        if loss is None:
            return (self.logprobs(hidden, targets, temperature),)
        if not torch.is_grad_enabled():
            stats = _joined(
                _Softmax(self, hidden, targets, chunk, temperature).stats
                for chunk in self.chunks(len(hidden))
            )
            return *stats, loss.of(slice(None), stats)
        adapter = self.rows, self._inner(hidden), self.weight_up
        outputs: tuple[Tensor, ...] = _FusedLoss.apply(  # type: ignore[no-untyped-call]
            hidden, self.weight, self.bias, *adapter, self, targets, temperature, loss
        )
        return outputs


def _joined(parts: Iterable[TokenStats]) -> TokenStats:
    return TokenStats(*map(torch.cat, zip(*parts, strict=True)))


def _row_maxima(logits: Tensor) -> Tensor:
    if logits.stride(1) == 1 or not len(logits) < 64 <= logits.shape[1]:
        return logits.amax(1)
    # torch reduces a narrow column-major matrix slowly. Folded, it is wide enough for its vectors.
    columns, folded = logits.T, logits.shape[1] // 64 * 64
    partial = columns[:folded].reshape(folded // 64, -1).amax(0).view(64, -1)
    return torch.cat([partial, columns[folded:]]).amax(0)


def shift(logits: Tensor, temperature: float) -> Tensor:
    """Applies the temperature in place, leaving each row's largest logit at 0."""
    logits -= _row_maxima(logits)[:, None]
    return logits if temperature == 1 else logits.div_(temperature)


@compiled
def _exponentiate(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Replaces the logits by exp(z), where z = (logit - top) / temperature.

    Returns each row's top logit, and its sums of exp(z) and of z exp(z).
    """
    top = _row_maxima(logits)
    norm = moment = torch.zeros_like(top)
    for block in [logits] if logits.is_cuda else logits.split(_CACHED_LOGITS // len(top) + 1, 1):
        z = block - top[:, None]
        z = z if temperature == 1 else z.div_(temperature)
        norm = norm + block.copy_(z).exp_().sum(1)
        moment = moment + z.mul_(block).sum(1)
    return top, norm, moment


def _log_sum_exp_by_row(values: Tensor, rows: Tensor, count: int) -> Tensor:
    top = values.new_full((count,), -torch.inf).scatter_reduce_(0, rows, values, "amax")
    return top + torch.zeros_like(top).index_add_(0, rows, (values - top[rows]).exp()).log()


class _Softmax:
    """Holds one chunk's distribution, in a buffer that then becomes the gradient of its logits."""

    def __init__(
        self,
        head: OutputHead,
        hidden: Tensor,
        targets: TargetTokens,
        chunk: slice,
        temperature: float,
        inner: Tensor | None = None,
    ) -> None:
        logits = head.logits(hidden[chunk], None if inner is None else inner[chunk])
        self._factor = head.scale / temperature
        self._cap_slope = 1 - (logits / head.softcap).square_() if head.softcap else None
        self._ids, self._kept = targets.ids[chunk, None], targets.kept(chunk)
        watched_ids = targets.watched_ids
        self._watched = self._ids[:, :0] if watched_ids is None else watched_ids[chunk]
        chosen, watched = logits.gather(1, self._ids)[:, 0], logits.gather(1, self._watched)
        kept_logits = None if self._kept is None else logits[self._kept]
        top, self._norm, moment = _exponentiate(logits, temperature)
        self._mass, self._mean = logits, moment / self._norm
        chosen, watched = (chosen - top) / temperature, (watched - top[:, None]) / temperature
        if self._kept is not None and kept_logits is not None:
            rows = self._kept[0]
            shifted = (kept_logits - top[rows]) / temperature
            log_norm = _log_sum_exp_by_row(shifted, rows, len(top))
            self._kept_probabilities = (shifted - log_norm[rows]).exp()
        full = chosen - self._norm.log()
        sampled = full if self._kept is None else chosen - log_norm
        watched = watched - self._norm.log()[:, None]
        self.stats = TokenStats(sampled, full, self._norm.log() - self._mean, watched)

    def gradient(self, slopes: Sequence[Tensor | None], scale: float) -> Tensor:
        """Uses d logp / dz = onehot - p, over kept tokens or all, and dH / dz = p (mean z - z)."""
        sampled, full, entropy, watched = (
            torch.zeros_like(stat) if slope is None else slope * (self._factor * scale)
            for stat, slope in zip(self.stats, slopes, strict=True)
        )
        over_all = (full + sampled if self._kept is None else full) + watched.sum(1)
        if slopes[2] is None:
            gradient = self._mass.mul_((-over_all / self._norm)[:, None])
        else:
            tilt = torch.xlogy(self._mass, self._mass).mul_((-entropy / self._norm)[:, None])
            level = (entropy * self._mean - over_all) / self._norm
            gradient = self._mass.mul_(level[:, None]).add_(tilt)
        gradient.scatter_add_(1, self._ids, (sampled + full)[:, None])
        gradient.scatter_add_(1, self._watched, watched)
        if self._kept is not None:
            gradient[self._kept] -= sampled[self._kept[0]] * self._kept_probabilities
        return gradient if self._cap_slope is None else gradient.mul_(self._cap_slope)


@torch.enable_grad()
def _value_and_slopes(
    loss: HeadLoss, chunk: slice, stats: Iterable[Tensor]
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    leaves = TokenStats(*(stat.clone().requires_grad_() for stat in stats))
    value = loss.of(chunk, leaves)
    return value.detach(), torch.autograd.grad(value, leaves, allow_unused=True)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        inner: Tensor | None,
        up: Tensor | None,
        head: OutputHead,
        targets: TargetTokens,
        temperature: float,
        loss: HeadLoss,
    ) -> tuple[Tensor, ...]:
        chunks, parts = list(head.chunks(len(hidden))), []
        softmax_of = partial(_Softmax, head, hidden, targets, temperature=temperature, inner=inner)
        total = hidden.new_zeros((), dtype=torch.float32)
        at_once = loss.tokenwise or len(chunks) == 1
        if not at_once:
            parts = [softmax_of(chunk).stats for chunk in chunks]
            total, all_slopes = _value_and_slopes(loss, slice(None), _joined(parts))
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.empty_like(weight) if weight.requires_grad else None
        grad_bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        grad_rows, grad_inner, grad_up = (
            None if part is None else torch.zeros_like(part) for part in (rows, inner, up)
        )
        for chunk in chunks:
            softmax = softmax_of(chunk)
            if at_once:
                parts.append(softmax.stats)
                value, slopes = _value_and_slopes(loss, chunk, softmax.stats)
                total += value
            else:
                slopes = tuple(None if slope is None else slope[chunk] for slope in all_slopes)
            gradient = softmax.gradient(slopes, loss.scale).to(weight.dtype)
            if inner is not None and up is not None:
                assert grad_inner is not None and grad_up is not None
                grad_inner[chunk] = gradient @ up
                grad_up.addmm_(gradient.T, inner[chunk])
            if rows is not None and grad_rows is not None:
                replaced = gradient[:, head.row_ids]
                grad_rows.addmm_(replaced.T, hidden[chunk])
                gradient.index_fill_(1, head.row_ids, 0)
                grad_hidden[chunk] = torch.addmm(replaced @ rows, gradient, weight)
            else:
                grad_hidden[chunk] = gradient @ weight
            if grad_weight is not None:
                grad_weight.addmm_(gradient.T, hidden[chunk], beta=1 if chunk.start else 0)
            if grad_bias is not None:
                grad_bias += gradient.sum(0)
            del softmax, gradient
        ctx.gradients = [grad_hidden, grad_weight, grad_bias, grad_rows, grad_inner, grad_up]
        ctx.scale = loss.scale
        outputs = _joined(parts)
        ctx.mark_non_differentiable(*outputs)
        return *outputs, total

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up the references lets autograd take these tensors instead of copying them.
        gradients, ctx.gradients = ctx.gradients, None
        factor = grad_outputs[-1] / ctx.scale
        scaled = [None if grad is None else grad.mul_(factor) for grad in gradients]
        return *scaled, None, None, None, None
