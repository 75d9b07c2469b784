"""Saving an adapter in peft's format."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from quartet.models.adapter_plan import AdapterPlan, is_tied, token_weights
from quartet.models.adapter_reading import STORED_ROWS
from quartet.models.adapters import BASE, is_linear, matrix_names
from quartet.models.token_rows import ROWS
from quartet.saved_adapter import PREFIX, WEIGHTS, base_settings

# peft saves the modules of these names with every classifier.
_HEADS = {"score", "classifier"}


def _is_module_target(model: PreTrainedModel, weight: str) -> bool:
    layer = model.get_submodule(weight.rpartition(".")[0])
    is_token_layer = isinstance(layer, nn.Embedding) or layer is model.get_output_embeddings()
    return is_token_layer or is_linear(model, weight)


def _stored_matrices(
    model: PreTrainedModel, plan: AdapterPlan, weight: str, down: Tensor, up: Tensor
) -> dict[str, Tensor]:
    path = weight.rpartition(".")[0]
    layer = model.get_submodule(path)
    if isinstance(layer, nn.Embedding):
        return {f"{path}.lora_embedding_A": up.T, f"{path}.lora_embedding_B": down.T}
    # peft wraps a module once for each of its adapted parameters, the first one innermost.
    own = [key for key, _ in layer.named_parameters(path, recurse=False) if key in plan.changes]
    path += BASE * own[::-1].index(weight)
    return {f"{path}.lora_A.weight": down, f"{path}.lora_B.weight": up}


def _stored_name(plan: AdapterPlan, name: str) -> str:
    """Returns peft's name for a tensor that is no low-rank matrix."""
    path, _, key = name.rpartition(".")
    if name.endswith(ROWS):
        # Despite its name, peft's `delta` holds the rows themselves.
        return f"{path}.{STORED_ROWS}"
    if f"{path}.weight" in plan.rows:
        return f"{path}.token_adapter{BASE}.{key}"
    return f"{path}{BASE}.{key}" if f"{path}.weight" in plan.changes else name


def save_adapter(
    folder: Path,
    model: PreTrainedModel,
    plan: AdapterPlan,
    trained: Mapping[str, Tensor],
    frozen: Mapping[str, Tensor] = {},
    *,
    base: str,
    task: str = "CAUSAL_LM",
    dropout: float = 0,
) -> None:
    """`model` is the base model without the adapter, and may be on the meta device.

    `trained` may also hold a classifier's head. `frozen` is what peft would not find in `base`.
    """
    from peft import LoraConfig

    stored, names = dict[str, Tensor](), matrix_names(model, plan)
    for weight, change in plan.changes.items():
        matrices = [trained[name] for name in names[weight] if name in trained] or change.start
        stored |= _stored_matrices(model, plan, weight, *matrices or ())
    others = {k: trained[k] for k in trained.keys() - {n for pair in names.values() for n in pair}}
    embedding, *output = token_weights(model)
    stays_tied = is_tied(model) and (embedding in plan.changes or plan.is_whole(embedding))
    if stays_tied and plan.is_whole(embedding):
        others[output[0]] = others[embedding]
    stored |= {_stored_name(plan, name): tensor for name, tensor in {**frozen, **others}.items()}

    heads = (key for key in others if not (key.endswith(ROWS) or plan.is_whole(key)))
    owners = {key.rpartition(".")[0] for key in heads if key.partition(".")[0] not in _HEADS}
    # Layers are listed by their full names, since a vision tower's can have the same suffixes.
    modules = {w.removesuffix(".weight"): w for w in plan.changes if _is_module_target(model, w)}
    parameters = {w: w for w in plan.changes if not _is_module_target(model, w)}
    targets = {name: plan.changes[weight] for name, weight in (modules | parameters).items()}
    rank, alpha, rslora = Counter(
        (c.rank, c.alpha, c.rslora) for c in targets.values()
    ).most_common(1)[0][0]
    rows = {w.removesuffix(".weight"): ids for w, ids in plan.rows.items() if w + ROWS in others}
    LoraConfig(
        task_type=task,
        **base_settings(base, is_folder=Path(base).is_dir()),
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        use_rslora=rslora,
        rank_pattern={re.escape(n): c.rank for n, c in targets.items() if c.rank != rank},
        alpha_pattern={re.escape(n): c.alpha for n, c in targets.items() if c.alpha != alpha},
        # peft refuses dropout in an adapter that has parameters among its targets.
        lora_dropout=0.0 if parameters else dropout,
        target_modules=sorted(modules),
        target_parameters=sorted(parameters) or None,
        modules_to_save=sorted({*plan.whole, *owners}) or None,
        trainable_token_indices=rows or None,
        ensure_weight_tying=stays_tied,
    ).save_pretrained(str(folder))
    # Tied layers have the same tensors, and safetensors stores none that share memory.
    copies = {PREFIX + k: t.clone(memory_format=torch.contiguous_format) for k, t in stored.items()}
    safetensors.torch.save_file(copies, folder / WEIGHTS)
