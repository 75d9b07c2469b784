"""The names under which vLLM takes a trainer's tensors.

A trainer sends them as transformers holds them, with experts stacked, for instance. Of a model such
as Qwen3.5, it may also hold only the text part. vLLM expects the whole model's checkpoint. Models
on the meta device, which have no weights, know the mapping.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion

from quartet.models.loading import from_pretrained
from quartet.models.sight import language_model_class
from quartet.pretrained import load_config
from quartet.v1 import types_pb2


def _whole_class(config: PreTrainedConfig) -> Any:
    has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def whole_skeleton(name: str) -> PreTrainedModel:
    """The model with its vision tower, if it has one."""
    config = load_config(name)
    with torch.device("meta"):
        model: PreTrainedModel = _whole_class(config).from_config(config)
    return model


def trained_skeleton(spec: types_pb2.ModelSpec) -> PreTrainedModel:
    """The model as a trainer holds it, without an adapter."""
    with torch.device("meta"):
        model: PreTrainedModel = language_model_class(spec).from_config(load_config(spec.name))
    return model


def _prefixes(model: PreTrainedModel) -> tuple[str, str]:
    """Of the text layers, which lie beside the embeddings, and of the output layer."""
    names = {module: name for name, module in model.named_modules()}
    layers = names[model.get_input_embeddings()].rpartition(".")[0]
    return f"{layers}.", f"{names[model.get_output_embeddings()]}."


def names_in_whole(trained: PreTrainedModel, whole: PreTrainedModel) -> dict[str, str]:
    """For each of the trained model's tensors, its name in the whole model."""
    names = {name: name for name in trained.state_dict()}
    if type(trained) is type(whole):
        return names
    for old, new in zip(_prefixes(trained), _prefixes(whole), strict=True):
        names |= {name: new + name.removeprefix(old) for name in names if name.startswith(old)}
    return names


class CheckpointNames:
    def __init__(self, spec: types_pb2.ModelSpec) -> None:
        self.trained = self._whole = trained_skeleton(spec)
        if (kind := _whole_class(load_config(spec.name))) is AutoModelForImageTextToText:
            # These models' names depend on which release of transformers saved them.
            self._whole = from_pretrained(kind, spec.name, {}, device_map="meta")
        self._names = names_in_whole(self.trained, self._whole)

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed = {self._names[name]: tensor for name, tensor in tensors.items()}
        converted: dict[str, Tensor] = revert_weight_conversion(self._whole, renamed)
        return converted
