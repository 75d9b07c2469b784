"""Skipping the last layer's feed-forward block for tokens whose output is never read.

No later layer attends to them, and most of a prompt is such tokens.
"""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer


class LastLayer:
    """Runs the block only on the tokens in the `read` of the layout that the layer gets."""

    def __init__(self, layer: nn.Module, block: nn.Module) -> None:
        self._modules = layer, block
        self._layer, self._block = layer.forward, block.forward
        self._read: Tensor | None = None
        layer.forward, block.forward = self._run_layer, self._run_block

    @classmethod
    def of(cls, model: nn.Module) -> "LastLayer | None":
        layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        block = getattr(layers[-1], "mlp", None) if layers else None
        return cls(layers[-1], block) if isinstance(block, nn.Module) else None

    def _run_layer(self, *arguments: Any, **options: Any) -> Any:
        # This is set on each call of the layer, since the backward pass may run the layer again.
        self._read = getattr(options.get("quartet_layout"), "read", None)
        return self._layer(*arguments, **options)

    def _run_block(self, hidden: Tensor) -> Any:
        if self._read is None:
            return self._block(hidden)
        read = self._read.to(hidden.device)
        output = self._block(hidden.index_select(1, read))
        # gpt-oss's block also returns its router's scores, which its layer drops.
        rows, *others = output if isinstance(output, tuple) else (output,)
        whole = rows.new_zeros(hidden.shape).index_copy_(1, read, rows)
        return (whole, *others) if others else whole

    def undo(self) -> None:
        layer, block = self._modules
        layer.forward, block.forward = self._layer, self._block
