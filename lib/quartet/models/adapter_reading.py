"""Reading a saved adapter's tensors into a plan.

peft applies the adapter's settings to a model on the meta device, which gives its targets, ranks
and scales in every form that peft takes. Each of the saved tensors must then find its place.
"""

import re
import warnings
from dataclasses import replace
from typing import Any

import safetensors.torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from quartet.errors import InputError, summary
from quartet.models.adapter_plan import AdapterPlan, LowRank, ends_with, is_tied, token_weights
from quartet.models.loading import skeleton_of
from quartet.models.towers import renaming, whole_class
from quartet.pretrained import load_config
from quartet.saved_adapter import PREFIX, SavedAdapter

STORED_ROWS = "token_adapter.trainable_tokens_delta"
# Only these settings decide where the low-rank matrices go, and how they are scaled.
_PLACING = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules"),
    *("target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
_WRAPPERS = r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$)"


class _MisfitError(Exception):
    """The adapter was not saved from this class of model."""


def _plain(name: str) -> str:
    return re.sub(_WRAPPERS, "", name)


def _with_peft_layers(
    model: PreTrainedModel, adapter: SavedAdapter, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Adds empty layers to the model. Returns the tensors under the names of today's classes."""
    from peft import LoraConfig, inject_adapter_in_model
    from peft.utils import transformers_weight_conversion as conversion

    settings = adapter.settings.model_dump(include=_PLACING, exclude_none=True)
    try:
        config = LoraConfig(**settings, init_lora_weights=False)
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        renamed = conversion.convert_peft_adapter_state_dict_for_transformers(
            model, config, tensors
        )
    except (ValueError, TypeError, AttributeError, RuntimeError, re.error) as error:
        raise _MisfitError(summary(error)) from error
    return {name.removeprefix(PREFIX): tensor for name, tensor in renamed.items()}


def _take_changes(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, LowRank]:
    """Moves the low-rank matrices out of `tensors`."""
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if hasattr(m, "lora_A")}
    changes = {}
    for name, layer in layers.items():
        if layer.lora_embedding_A:
            keys = "lora_embedding_B", "lora_embedding_A"
            expected = [getattr(layer, key)["default"].shape for key in keys]
        else:
            keys = "lora_A.weight", "lora_B.weight"
            expected = [layer.lora_A["default"].weight.shape, layer.lora_B["default"].weight.shape]
        if not all(f"{name}.{key}" in tensors for key in keys):
            continue
        down, up = (tensors.pop(f"{name}.{key}") for key in keys)
        if [down.shape, up.shape] != expected:
            raise _MisfitError(f"its matrices for {name} have other shapes")
        start = (down.T, up.T) if layer.lora_embedding_A else (down, up)
        weight = f"{_plain(name)}.{getattr(layer, 'parameter_name', 'weight')}"
        settings = layer.r["default"], layer.lora_alpha["default"], layer.use_rslora["default"]
        changes[weight] = LowRank(*settings, start)
    return changes


def _take_rows(
    adapter: SavedAdapter, tensors: dict[str, Tensor], shapes: dict[str, Any]
) -> dict[str, tuple[list[int], Tensor]]:
    """Moves the trained tokens' rows out of `tensors`."""
    indices, rows = adapter.settings.trainable_token_indices or [], {}
    for key in [key for key in tensors if key.endswith(STORED_ROWS)]:
        layer, values = key.removesuffix(f".{STORED_ROWS}"), tensors.pop(key)
        if isinstance(indices, dict):
            # A tied output layer has the embedding's tokens, without being listed.
            listed = [tokens for ending, tokens in indices.items() if ends_with(layer, ending)]
            tokens = (listed or list(indices.values()))[0]
        else:
            tokens = indices
        if values.shape != (len(tokens), *shapes.get(f"{layer}.weight", ())[1:]):
            raise _MisfitError(f"it has no place for {key}")
        rows[f"{layer}.weight"] = tokens, values
    return rows


def _tied(plan: AdapterPlan, embedding: str, output: str, *, kept: bool) -> AdapterPlan:
    """Says what peft does to a tied model. Unless the tie is `kept`, training a layer undoes it."""
    changes, replaced, whole = dict(plan.changes), dict(plan.replaced), plan.whole
    if kept and plan.is_whole(embedding):
        whole = tuple(dict.fromkeys([*whole, output.removesuffix(".weight")]))
        replaced[output] = replaced[embedding]
    elif kept and embedding in changes:
        changes[output] = changes[embedding]
    plan = replace(plan, whole=whole)
    frozen = [name for name in (embedding, output) if not plan.is_whole(name)]
    # Frozen layers still share one matrix, under whichever name it was saved.
    if shared := [replaced[name] for name in frozen if name in replaced]:
        replaced |= dict.fromkeys(frozen, shared[0])
    rows = dict(plan.replaced_rows)
    if embedding in rows:
        rows.setdefault(output, rows[embedding])
    treatments = {
        (name in changes, plan.is_whole(name), tuple(rows[name][0]) if name in rows else ())
        for name in (embedding, output)
    }
    is_trained = embedding in changes or plan.is_whole(embedding)
    unties = len(treatments) > 1 or (is_trained and not kept)
    return replace(plan, changes=changes, replaced=replaced, replaced_rows=rows, unties=unties)


def _plan_in(model: PreTrainedModel, adapter: SavedAdapter) -> AdapterPlan:
    """Returns the plan in the names of `model`, which is on the meta device and is used up."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    modules, tied = [name for name, _ in model.named_modules()], is_tied(model)
    tokens = token_weights(model)
    tensors = _with_peft_layers(model, adapter, safetensors.torch.load_file(adapter.weights))
    changes, rows = _take_changes(model, tensors), _take_rows(adapter, tensors, shapes)
    if tied and adapter.settings.ensure_weight_tying and tokens[0] in changes:
        # The output layer's matrices are the embedding's again.
        copies = tokens[1].removesuffix("weight") + "lora_"
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(copies)}
    replaced = {_plain(k): v for k, v in tensors.items() if ".original_module." not in k}
    if strays := [key for key, tensor in replaced.items() if shapes.get(key) != tensor.shape]:
        raise _MisfitError(f"it has no place for {strays[0]}")
    whole = [
        module
        for module in modules
        if any(ends_with(module, ending) for ending in adapter.settings.modules_to_save or ())
        and any(key.startswith(f"{module}.") for key in replaced)
    ]
    plan = AdapterPlan(changes, tuple(whole), {}, replaced, rows, is_saved=True)
    if tied:
        plan = _tied(plan, *tokens, kept=adapter.settings.ensure_weight_tying)
    return replace(plan, rows={name: sorted(ids) for name, (ids, _) in plan.replaced_rows.items()})


def read_plan(adapter: SavedAdapter) -> tuple[AdapterPlan, PreTrainedModel]:
    """Returns the plan, and on the meta device the class of model whose names it has."""
    kinds = [whole_class(load_config(adapter.name)), transformers.AutoModelForCausalLM]
    if adapter.task:
        kinds = [getattr(transformers, f"AutoModelFor{adapter.task}")]
    reasons = []
    for kind in dict.fromkeys(kinds):
        try:
            plan = _plan_in(skeleton_of(kind, adapter.name), adapter)
        except (_MisfitError, ValueError) as error:
            reasons.append(str(error).partition("\n")[0])
        else:
            return plan, skeleton_of(kind, adapter.name)
    raise InputError(
        f"the adapter {adapter.name} does not fit its base model {adapter.base}: {reasons[0]}"
    )


def saved_plan(model: PreTrainedModel, adapter: SavedAdapter) -> AdapterPlan:
    """Returns the adapter's plan for `model`, without the towers or the head that it lacks."""
    plan, saved_from = read_plan(adapter)
    plan = plan.renamed(renaming(saved_from, model))
    names = {*model.state_dict(), *(name for name, _ in model.named_modules())}
    tables = ("changes", "rows", "replaced", "replaced_rows")
    kept = {t: {k: v for k, v in getattr(plan, t).items() if k in names} for t in tables}
    if not kept["changes"]:
        raise InputError(f"the adapter {adapter.name} adapts no layer of a {type(model).__name__}")
    whole = tuple(module for module in plan.whole if module in names)
    return replace(plan, whole=whole, unties=plan.unties and is_tied(model), **kept)  # type: ignore[arg-type]
