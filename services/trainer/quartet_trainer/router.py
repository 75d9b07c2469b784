"""The load-balancing loss of a mixture of experts (arXiv 2101.03961), over a whole update.

It is E sum_e f_e P_e, where f_e is how often a token goes to expert e and P_e the mean probability
of that, over all layers and all tokens. Taken per micro-batch it would depend on their size, so a
pass without gradients first counts f.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quartet.errors import InputError
from quartet.models.decoder import Decoder
from quartet_trainer.mesh import Mesh


class RouterLoss:
    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        self._mesh = mesh
        self._top_k: int = getattr(decoder.config, "num_experts_per_tok", 0)
        self._token_counts = torch.empty(0)
        self._logits: tuple[Tensor, ...] = ()
        self._sums: Tensor | None = None
        layers: Any = decoder.model.base_model
        if not self._top_k or "router_logits" not in layers.can_record_outputs:
            raise InputError(f"a {decoder.config.model_type} has no router for train.router_coef")
        decoder.on_tokens = lambda counts: setattr(self, "_token_counts", counts.float())
        layers.register_forward_pre_hook(
            lambda _, arguments, options: (arguments, options | {"output_router_logits": True}),
            with_kwargs=True,
        )
        layers.register_forward_hook(lambda *call: setattr(self, "_logits", call[-1].router_logits))

    def _probabilities(self) -> list[Tensor]:
        """Returns the last pass's routing probabilities, [tokens, experts] for each layer."""
        logits, self._logits = self._logits, ()
        return [layer.float().softmax(-1).view(len(self._token_counts), -1) for layer in logits]

    def count(self, *, idle: bool = False) -> None:
        """Adds the last pass's choices of experts, and their probabilities, to the sums."""
        for layer in self._probabilities():
            picks = torch.zeros_like(layer).scatter_(1, layer.topk(self._top_k).indices, 1)
            sums = (self._token_counts @ torch.stack([picks, layer])).double()
            sums = torch.zeros_like(sums) if idle else sums
            self._sums = sums if self._sums is None else self._sums + sums

    def loss_and_slopes(self) -> tuple[float, Tensor]:
        """Returns the counted passes' loss, and its derivative by each expert's probability.

        All ranks call it.
        """
        sums, self._sums = self._sums, None
        assert sums is not None
        dist.all_reduce(sums, group=self._mesh.zero_group)
        picks, probabilities = sums
        rows = picks.sum() / self._top_k
        slopes = (len(picks) * picks / rows**2).float()
        return float(slopes.double() @ probabilities), slopes

    def last_pass_loss(self, slopes: Tensor | None) -> Tensor:
        """Returns the last pass's part of the loss, scaled up to all the micro-batch's tokens."""
        assert slopes is not None
        parts = [self._token_counts @ layer @ slopes for layer in self._probabilities()]
        return torch.stack(parts).sum() * self._mesh.sp_size
