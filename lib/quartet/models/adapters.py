"""LoRA (arXiv 2106.09685), through peft. An adapter is never merged into a live model."""

import contextlib
import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from quartet.errors import InputError
from quartet.models.compilation import compiled
from quartet.models.loading import named_weights, text_part
from quartet.models.rounding import round_stochastically, rounding_noise
from quartet.models.token_rows import ROWS, add_token_rows
from quartet.v1 import types_pb2

# peft adds these to a layer's name, for its frozen part and for its two matrices.
BASE, DOWN, UP = ".base_layer", ".lora_A.default", ".lora_B.default"
# These layers choose experts, and vLLM takes no adapter for them.
_ROUTERS = {"gate", "router", "shared_expert_gate"}
# peft refuses their `out_proj`, whose weight Mamba's fused kernel reads directly.
_MAMBA_MODELS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def _targets(model: PreTrainedModel, wanted: list[str]) -> dict[str, nn.Module]:
    text = set(text_part(model).modules())
    layers = {
        name: layer
        for prefix, block in model.named_modules()
        if isinstance(block, GradientCheckpointingLayer) and block in text
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear | Conv1D) and not _ROUTERS & set(name.split("."))
        if not (name.endswith(".out_proj") and model.config.model_type in _MAMBA_MODELS)
    }
    known = sorted({name.rpartition(".")[2] for name in layers})
    if not known or set(wanted) - set(known):
        raise InputError(f"model.lora_targets must be among {type(model).__name__}'s {known}")
    return {n: layer for n, layer in layers.items() if n.rpartition(".")[2] in (wanted or known)}


def add_adapter(model: PreTrainedModel, spec: types_pb2.Adapter, seed: int | None = 0) -> None:
    """Adds an adapter and freezes the rest. Without a seed, it stays on the meta device."""
    from peft import LoraConfig, inject_adapter_in_model

    if not (spec.rank and spec.alpha > 0):
        raise InputError("an adapter needs a rank and an alpha above 0")
    targets = _targets(model, list(spec.targets))
    config = LoraConfig(
        r=spec.rank,
        lora_alpha=spec.alpha,  # type: ignore[arg-type]
        target_modules=list(targets),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in targets.values()),
    )
    inject_adapter_in_model(config, model, low_cpu_mem_usage=seed is None)
    model.eval()
    dtype = next(model.get_input_embeddings().parameters()).dtype
    for name, weight in adapter_weights(model).items():
        start = weight if seed is None else first_weight(name, weight.shape, seed)
        weight.data = start.to(weight.device, dtype)
    if spec.tokens:
        add_token_rows(model, spec.tokens)
    if dtype != torch.float32:
        for name in targets:
            layer = model.get_submodule(name)
            layer.forward = _UnbiasedForward(layer, name)


@compiled
def _add_and_round(base: Tensor, change: Tensor, noise: Tensor) -> Tensor:
    return round_stochastically(base.float().add_(change), noise, base.dtype)


class _UnbiasedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, base: Tensor, change: Tensor, noise: Tensor) -> Tensor:
        return _add_and_round(base.detach(), change.detach(), noise)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient, None


class _UnbiasedForward:
    """Runs an adapted layer in 16 bits, where peft's sum would round most of the adapter away.

    Each output keeps its random number, so that a sampler, a trainer and a recomputation agree.
    """

    def __init__(self, layer: Any, name: str) -> None:
        self._layer, self._name = layer, name
        self._noise: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        layer = self._layer
        base: Tensor = layer.base_layer(x)
        if layer.disable_adapters:
            return base
        change: Tensor = layer.lora_B.default(layer.lora_A.default(x) * layer.scaling["default"])
        if base.dtype == torch.float32:
            # The decoder's probes run a 16-bit model in float32.
            return base + change
        if self._noise is None:
            self._noise = rounding_noise(base.shape[-1:], base.dtype, self._name).to(base.device)
        total: Tensor = _UnbiasedSum.apply(base, change, self._noise)  # type: ignore[no-untyped-call]
        return total


def first_weight(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Returns peft's initialisation, but the same on any device and in any layout of ranks."""
    if UP in name:
        return torch.zeros(shape)
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    random = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
    return torch.empty(shape).uniform_(-1, 1, generator=random) / math.sqrt(shape[1])


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    weights = model.named_parameters()
    return {name: p for name, p in weights if DOWN in name or UP in name or name.endswith(ROWS)}


def synced_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the weights that a trainer sends to a replica."""
    return adapter_weights(model) or named_weights(model)


@contextlib.contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    # peft's own switch also flips `requires_grad`, on which DeepSpeed's bookkeeping rests.
    layers: list[Any] = [
        m for m in model.modules() if hasattr(m, "lora_A") or hasattr(m, "row_ids")
    ]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _stored_name(name: str) -> str:
    # Despite its name, peft's `delta` holds the rows themselves.
    name = name.replace(f"weight{ROWS}", "token_adapter.trainable_tokens_delta")
    return f"base_model.model.{name.replace('.default.', '.')}"


def save_adapter(
    folder: Path, weights: Mapping[str, Tensor], spec: types_pb2.ModelSpec, task: str = "CAUSAL_LM"
) -> None:
    """Saves the adapter in peft's format. `weights` may also hold a classifier's head."""
    from peft import LoraConfig

    name, _, revision = (spec.name, "", "") if spec.fingerprint else spec.name.partition("@")
    # Layers are listed by their full names, since a vision tower's can have the same suffixes.
    layers = {key.partition(DOWN)[0] for key in weights if DOWN in key}
    token_layers = [key.rpartition(".")[0] for key in weights if key.endswith(ROWS)]
    LoraConfig(
        task_type=task,
        base_model_name_or_path=name,
        revision=revision or None,
        r=spec.adapter.rank,
        lora_alpha=spec.adapter.alpha,  # type: ignore[arg-type]
        target_modules=sorted(layers),
        trainable_token_indices={key: list(spec.adapter.tokens) for key in token_layers} or None,
    ).save_pretrained(str(folder))
    stored = {_stored_name(key): weight.contiguous() for key, weight in weights.items()}
    safetensors.torch.save_file(stored, folder / "adapter_model.safetensors")
