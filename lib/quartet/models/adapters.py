"""LoRA (arXiv 2106.09685) in a live model, into whose weights an adapter is never merged."""

import contextlib
import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from quartet.errors import InputError
from quartet.models.adapted_layers import (
    DOWN_SUFFIX,
    UP_SUFFIX,
    EmbeddingForward,
    LinearForward,
    WeightForward,
    output_forward,
)
from quartet.models.adapter_plan import AdapterPlan, LowRank, new_plan
from quartet.models.adapter_reading import saved_plan
from quartet.models.bitsandbytes_layers import is_packed
from quartet.models.dropout import AdapterDropout
from quartet.models.loading import load_model, named_weights
from quartet.models.starting_weights import StartingWeights
from quartet.models.token_rows import ROWS, add_token_rows, check_embedding
from quartet.pretrained import adapter_of
from quartet.saved_adapter import EMBEDDING
from quartet.v1 import types_pb2

# peft adds these to a layer's name, for its frozen part and for its two matrices.
BASE, DOWN, UP = ".base_layer", ".lora_A.default", ".lora_B.default"
# This attribute marks a parameter as the adapter's. It outlasts sharding and freezing.
_MARK = "in_adapter"


def plan_of(model: PreTrainedModel, spec: types_pb2.ModelSpec) -> AdapterPlan:
    """Returns the plan for a base model. It is empty if `spec` has no adapter, new or saved."""
    if saved := adapter_of(spec.name):
        return saved_plan(model, saved).with_rows(model, spec.adapter.tokens)
    if spec.HasField("adapter"):
        return new_plan(model, spec.adapter, sees=spec.sees)
    return AdapterPlan()


def load_base(
    auto_class: Any,
    spec: types_pb2.ModelSpec,
    device: torch.device,
    new_head: Mapping[str, Any] = {},
    *,
    spread: bool = False,
) -> PreTrainedModel:
    """Loads the stored weights, which `StartingWeights` has yet to amend."""
    base = types_pb2.ModelSpec()
    base.CopyFrom(spec)
    base.ClearField("special_tokens")
    if saved := adapter_of(spec.name):
        base.name, new_head = saved.base, saved.head | dict(new_head)
    return load_model(auto_class, base, device, new_head, spread=spread)


def load_adapted(
    auto_class: Any, spec: types_pb2.ModelSpec, device: torch.device, *, spread: bool = False
) -> PreTrainedModel:
    """Loads the model with its adapter, if it has one."""
    model = load_base(auto_class, spec, device, spread=spread)
    plan = plan_of(model, spec)
    StartingWeights(model, plan, spec)
    if missing := sorted(getattr(model, "new_weights", ())):
        raise InputError(f"neither {spec.name} nor its base model has weights for {missing[0]}")
    add_adapter(model, plan)
    return model


def is_linear(model: PreTrainedModel, weight: str) -> bool:
    """Returns whether the weight is a linear layer's, other than the output layer's."""
    path, _, key = weight.rpartition(".")
    layer = model.get_submodule(path)
    is_output = layer is model.get_output_embeddings()
    return key == "weight" and isinstance(layer, nn.Linear | Conv1D) and not is_output


def matrix_names(model: PreTrainedModel, plan: AdapterPlan) -> dict[str, tuple[str, str]]:
    """Maps each changed weight to the names of its `down` and `up`. `model` has no adapter yet."""
    # Tied weights share their matrices, which go by the first weight's name.
    first = {parameter: name for name, parameter in model.named_parameters()}
    names = {}
    for weight in plan.changes:
        path, owner = weight.removesuffix(".weight"), first[model.get_parameter(weight)]
        if is_linear(model, weight):
            names[weight] = f"{path}{DOWN}.weight", f"{path}{UP}.weight"
        else:
            names[weight] = owner + DOWN_SUFFIX, owner + UP_SUFFIX
    return names


def add_adapter(
    model: PreTrainedModel, plan: AdapterPlan, seed: int | None = 0, dropout: float = 0
) -> dict[str, Tensor]:
    """Adds an adapter and freezes the rest. Without a seed, its matrices stay on the meta device.

    Returns a saved adapter's matrices by name, for `first_weight`.
    """
    if not (plan.changes or plan.is_saved):
        return {}
    if not 0 <= dropout < 1:
        raise InputError("an adapter's dropout must be from 0 to below 1")
    names, frozen = matrix_names(model, plan), set(model.parameters())
    whole = [p for module in plan.whole for p in model.get_submodule(module).parameters()]
    if any(map(is_packed, whole)):
        raise InputError(
            "a module that is kept in 4 bits cannot be trained whole; leave out model.four_bit, or "
            "keep model.lora_whole_modules to the embedding, the output layer and norms"
        )
    dtype = next(model.get_input_embeddings().parameters()).dtype
    linear = {name: change for name, change in plan.changes.items() if is_linear(model, name)}
    shared: dict[Tensor, tuple[nn.Parameter, nn.Parameter]] = {}
    for name in sorted(plan.changes.keys() - linear.keys()):
        _adapt_weight(model, name, plan.changes[name], shared, dropout)
    if linear:
        _adapt_linear_layers(model, linear, dtype, dropout, on_meta=seed is None)
    saved = {
        name: matrix
        for weight, change in plan.changes.items()
        for name, matrix in zip(names[weight], change.start or (), strict=False)
    }
    for name in {name for pair in names.values() for name in pair}:
        matrix = model.get_parameter(name)
        start = matrix if seed is None else first_weight(name, matrix.shape, seed, saved)
        matrix.data = start.to(matrix.device, dtype)
    add_token_rows(model, plan.rows)
    trained = {*whole, *set(model.parameters()) - frozen}
    for parameter in model.parameters():
        vars(parameter.requires_grad_(parameter in trained))[_MARK] = parameter in trained
    model.eval()
    return saved


def _adapt_linear_layers(
    model: PreTrainedModel,
    changes: Mapping[str, LowRank],
    dtype: torch.dtype,
    dropout: float,
    *,
    on_meta: bool,
) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    layers = {name.removesuffix(".weight"): change for name, change in changes.items()}
    rank = next(iter(layers.values())).rank
    config = LoraConfig(
        r=rank,
        rank_pattern={re.escape(name): c.rank for name, c in layers.items() if c.rank != rank},
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in layers),
    )
    inject_adapter_in_model(config, model, low_cpu_mem_usage=on_meta)
    for name, change in layers.items():
        layer: Any = model.get_submodule(name)
        layer.scaling["default"] = change.scale
        if dropout:
            layer.lora_dropout["default"] = AdapterDropout(dropout)
        if dtype != torch.float32:
            layer.forward = LinearForward(layer, name)


def _adapt_weight(
    model: PreTrainedModel,
    name: str,
    change: LowRank,
    shared: dict[Tensor, tuple[nn.Parameter, nn.Parameter]],
    dropout: float,
) -> None:
    """Adapts an embedding, the output layer or experts. Tied weights get the `shared` matrices."""
    path, _, key = name.rpartition(".")
    layer: Any = model.get_submodule(path)
    weight = getattr(layer, key)
    if type(weight) is not nn.Parameter or weight.ndim not in (2, 3):
        raise InputError(f"an adapter cannot change {name}, which is no plain matrix")
    count, outputs, inputs = (1, *weight.shape)[-3:]
    if getattr(layer, "is_transposed", False):
        outputs, inputs = inputs, outputs
    down, up = (
        nn.Parameter(weight.new_empty(shape))
        for shape in [(count * change.rank, inputs), (outputs, count * change.rank)]
    )
    down, up = shared.setdefault(weight, (down, up))
    layer.register_parameter(key + DOWN_SUFFIX, down)
    layer.register_parameter(key + UP_SUFFIX, up)
    if isinstance(layer, nn.Embedding):
        check_embedding(model, layer)
        layer.forward = EmbeddingForward(layer, name, change.scale)  # type: ignore[assignment]
    elif layer is model.get_output_embeddings():
        layer.change_scale, layer.forward = change.scale, partial(output_forward, layer)
        layer.change_dropout = AdapterDropout(dropout) if dropout else nn.Identity()
    else:
        layer.forward = WeightForward(layer, name, change.rank, change.scale)


def first_weight(name: str, shape: torch.Size, seed: int, saved: Mapping[str, Tensor]) -> Tensor:
    """Returns a saved matrix, or a new one that is the same on any device and in any layout."""
    if name in saved:
        # New tokens get rows of zeros.
        return F.pad(saved[name], (0, 0, 0, shape[0] - len(saved[name]))).contiguous()
    if UP in name or name.endswith(UP_SUFFIX):
        return torch.zeros(shape)
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    random = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
    if re.search(rf"{EMBEDDING}\.weight{DOWN_SUFFIX}$", name):
        return torch.randn(shape, generator=random)
    return torch.empty(shape).uniform_(-1, 1, generator=random) / math.sqrt(shape[1])


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if getattr(p, _MARK, False)}


def synced_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the weights that a trainer sends to a replica."""
    return adapter_weights(model) or named_weights(model)


def can_switch_off(model: nn.Module) -> bool:
    """Returns whether `adapter_off` reaches all of the adapter."""
    return all(DOWN in name or UP in name or name.endswith(ROWS) for name in adapter_weights(model))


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
