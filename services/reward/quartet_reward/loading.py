"""Loading a classifier so that its scores are not rounded to half precision."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from quartet.models.device import local_device
from quartet.models.loading import load_model
from quartet.v1 import types_pb2


def load_classifier(auto_class: Any, spec: types_pb2.ModelSpec) -> PreTrainedModel:
    """Loads a model whose base computes in the precision of `spec`, and whose head in float32.

    Between 4 and 8, bfloat16 numbers are 0.03 apart, so close responses would get equal scores.
    """
    model = load_model(auto_class, spec, local_device(), spread=True)
    for module in model.children():
        if module is not model.base_model:
            module.float().register_forward_pre_hook(_inputs_to_float32)
    return model


def _inputs_to_float32(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
        for value in inputs
    )
