"""Loading a transformers model strictly, with dropout off."""

import logging
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from quartet.errors import InputError, summary
from quartet.models.device import dtype_for
from quartet.v1 import types_pb2

log = logging.getLogger(__name__)


def load_model(
    auto_class: Any,
    spec: types_pb2.ModelSpec,
    device: torch.device,
    new_head: Mapping[str, Any] = {},
) -> PreTrainedModel:
    """The model stays in eval mode for good: dropout would make the first ratio differ from 1.

    With `new_head`, which is settings for its config, weights outside its layers may be missing.
    """
    try:
        model, report = auto_class.from_pretrained(
            spec.name,
            dtype=dtype_for(spec.precision, device),
            trust_remote_code=False,
            output_loading_info=True,
            **new_head,
        )
    except Exception as error:
        raise InputError(f"cannot load the model {spec.name}: {summary(error)}") from error
    layers = f"{model.base_model_prefix}." if new_head else ""
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(layers)):
        raise InputError(
            f"{spec.name} has no weights for {', '.join(missing[:4])}, which a "
            f"{type(model).__name__} needs; they would start at random"
        )
    for parameter in model.parameters():
        parameter.data = parameter.contiguous()
    for module in list(model.modules()):
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                # The same formula as one kernel in place of eight.
                setattr(module, name, nn.GELU(approximate="tanh"))
    log.info("loaded %s as %s in %s", spec.name, type(model).__name__, model.dtype)
    return cast(PreTrainedModel, model.to(device).eval())


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and stored buffers. A tied tensor appears once, under its first name."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
