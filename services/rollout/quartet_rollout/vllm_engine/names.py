"""The names under which vLLM takes a trainer's tensors.

A trainer sends them as transformers holds them, with experts stacked, for instance. Of a model such
as Qwen3.5, it may also hold only the text part. vLLM expects the whole model's checkpoint. Models
on the meta device, which have no weights, know the mapping.
"""

from collections.abc import Mapping

from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from quartet.models.loading import from_pretrained, skeleton_of
from quartet.models.towers import renaming, whole_class
from quartet.models.vision_inputs import language_model_class
from quartet.pretrained import load_config
from quartet.v1 import types_pb2


def whole_skeleton(name: str) -> PreTrainedModel:
    """Returns the model on the meta device, with its vision tower if it has one."""
    return skeleton_of(whole_class(load_config(name)), name)


def trained_skeleton(spec: types_pb2.ModelSpec) -> PreTrainedModel:
    """Returns the model on the meta device as a trainer holds it, without an adapter."""
    return skeleton_of(language_model_class(spec), spec.name)


def names_in_whole(trained: PreTrainedModel, whole: PreTrainedModel) -> dict[str, str]:
    """Maps the name of each of the trained model's tensors to its name in the whole model."""
    rename = renaming(trained, whole)
    return {name: rename(name) for name in trained.state_dict()}


class CheckpointNames:
    def __init__(self, spec: types_pb2.ModelSpec) -> None:
        self.trained = self._whole = trained_skeleton(spec)
        if (kind := whole_class(load_config(spec.name))) is AutoModelForImageTextToText:
            # These models' names depend on which release of transformers saved them.
            self._whole = from_pretrained(kind, spec.name, {}, device_map="meta")
        self._names = names_in_whole(self.trained, self._whole)

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed = {self._names[name]: tensor for name, tensor in tensors.items()}
        converted: dict[str, Tensor] = revert_weight_conversion(self._whole, renamed)
        return converted
