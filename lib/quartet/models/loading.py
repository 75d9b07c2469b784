"""Loading a transformers model strictly, with dropout off."""

import logging
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from quartet import quantization
from quartet.errors import InputError, lacks_memory
from quartet.models.bitsandbytes_layers import is_packed, prepare_layers
from quartet.models.device import dtype_for
from quartet.models.new_tokens import add_new_tokens
from quartet.pretrained import (
    check_class,
    is_encoder,
    load_config,
    loading_error,
    own_class,
    source_of,
)
from quartet.v1 import types_pb2

log = logging.getLogger(__name__)

# These are the settings of QLoRA (arXiv 2305.14314).
FOUR_BIT: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": True}


class MissingWeightsError(InputError):
    """The checkpoint lacks a part of the class that it is loaded as."""


def _config_to_load(name: str, new_head: Mapping[str, Any], options: Any) -> PreTrainedConfig:
    config = load_config(name)
    config.update(dict(new_head))
    rounds = "quantization_config" in options
    if obstacle := quantization.loading_obstacle(name, config, four_bit=rounds):
        raise InputError(obstacle)
    stored, settings = quantization.stored_format(config), quantization.stored_settings(config)
    if stored in quantization.CONVERTED:
        settings["dequantize"] = True
    elif stored == quantization.FOUR_BIT:
        if "dtype" in options:
            settings["bnb_4bit_compute_dtype"] = options["dtype"]
        if new_head and settings.get("llm_int8_skip_modules"):
            # Without such a list, transformers leaves a head plain by itself.
            settings["llm_int8_skip_modules"] += ["score", "classifier"]
    return config


def _finish_conversion(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Casts a quantized checkpoint's plain weights, which transformers leaves as stored."""
    for name, weight in model.named_parameters():
        if name.endswith(".weight") and weight.is_floating_point() and not is_packed(weight):
            weight.data = weight.data.to(dtype)
    if not model.is_quantized:
        # transformers removes this only from the outer config.
        vars(model.config.get_text_config()).pop("quantization_config", None)


def from_pretrained(
    auto_class: Any, name: str, new_head: Mapping[str, Any], **options: Any
) -> PreTrainedModel:
    """Loads a model in eval mode, for good: dropout would make the first ratio differ from 1.

    With `new_head`, which is settings for its config, weights outside its layers may be missing.
    So may an encoder's pooler, and its last layer may have another size. The model's `new_weights`
    names all those, which the caller must set.
    """
    config = _config_to_load(name, new_head, options)
    check_class(name, auto_class._model_mapping.get(type(config), None))
    was_quantized = bool(quantization.stored_format(config))
    if head := vars(config).pop("stored_head", None):
        options["key_mapping"] = {rf"^{re.escape(head)}\.": "score."}
    if replaces_head := bool(new_head) and is_encoder(config):
        options["ignore_mismatched_sizes"] = True
    try:
        model, report = auto_class.from_pretrained(
            **source_of(name),
            config=config,
            output_loading_info=True,
            # By default it would fetch kernels from the hub, and run them.
            use_kernels=False,
            **options,
        )
    except Exception as error:
        if lacks_memory(error):
            raise
        raise loading_error(name, error, f"cannot load the model {name}") from error
    if model.base_model is model and isinstance(getattr(model, "model", None), PreTrainedModel):
        # The text classes of Llama 4 and Llama 3.2 Vision name their place in the whole model here.
        model.base_model_prefix = "model"
    layers = f"{model.base_model_prefix}." if new_head else ""
    model.new_weights = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    # BERT keeps the first layer of a classifier's head among its own, and a masked LM has none.
    pooler = (f"{layers}pooler.",) if replaces_head else ()
    missing = sorted(k for k in model.new_weights if k.startswith(layers))
    if missing := [key for key in missing if not key.startswith(pooler)]:
        raise MissingWeightsError(
            f"{name} has no weights for {', '.join(missing[:4])}, which a "
            f"{type(model).__name__} needs; they would start at random"
        )
    if was_quantized and "dtype" in options:
        _finish_conversion(model, options["dtype"])
    if head:
        # Otherwise an export would get the head's old name back.
        model._weight_conversions = None
    for module in list(model.modules()):
        for key, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                # This computes the same formula in one kernel instead of eight.
                setattr(module, key, nn.GELU(approximate="tanh"))
    return cast(PreTrainedModel, model.eval())


def skeleton_of(auto_class: Any, name: str) -> PreTrainedModel:
    """Builds the model on the meta device, from its config alone."""
    config, source = load_config(name), source_of(name)
    check_class(name, auto_class._model_mapping.get(type(config), None))
    build = partial(auto_class.from_config, trust_remote_code=False)
    if reference := own_class(config, auto_class.__name__):
        # `from_config` would take the code of the newest revision.
        kind: Any = get_class_from_dynamic_module(reference, **source)
        build = partial(kind._from_config)
    with torch.device("meta"):
        return cast(PreTrainedModel, build(config))


def rounds_on_loading(spec: types_pb2.ModelSpec) -> bool:
    """Returns whether loading quantizes to 4 bits. Weights stored in 4 bits stay as they are."""
    if not spec.four_bit:
        return False
    return quantization.stored_format(load_config(spec.name)) != quantization.FOUR_BIT


def unrounded_layers(model: PreTrainedModel) -> list[str]:
    """Returns patterns for the layers that `four_bit` leaves alone: the head, and any towers."""
    text = set(text_part(model).modules())
    outside = (name for name, m in model.named_modules() if m not in text and is_roundable(m))
    return [*get_keys_to_not_convert(model), *(model._keep_in_fp32_modules or ()), *outside]


def is_roundable(layer: nn.Module) -> bool:
    """transformers leaves the subclasses of `Linear`, such as some routers, as they are."""
    return type(layer) is nn.Linear or isinstance(layer, Conv1D)


def load_model(
    auto_class: Any,
    spec: types_pb2.ModelSpec,
    device: torch.device,
    new_head: Mapping[str, Any] = {},
    *,
    spread: bool = False,
) -> PreTrainedModel:
    """Loads the model without its adapter. `spread` divides its layers among the visible GPUs."""
    options: dict[str, Any] = {"dtype": dtype_for(spec.precision, device), "device_map": device}
    if spread and torch.cuda.device_count() > 1:
        options["device_map"] = "balanced"
    if rounds_on_loading(spec):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=FOUR_BIT["quant_type"],
            bnb_4bit_use_double_quant=FOUR_BIT["compress_statistics"],
            bnb_4bit_compute_dtype=options["dtype"],
            llm_int8_skip_modules=unrounded_layers(skeleton_of(auto_class, spec.name)),
        )
    model = from_pretrained(auto_class, spec.name, new_head, **options)
    if any(parameter.is_meta for parameter in model.parameters()):
        # What "balanced" cannot place, it leaves on the host.
        raise MemoryError
    prepare_layers(model, options["dtype"])
    for parameter in model.parameters():
        parameter.data = parameter.contiguous()
    add_new_tokens(model, spec)
    log.info("loaded %s as %s in %s", spec.name, type(model).__name__, model.dtype)
    return model


def text_part(model: PreTrainedModel) -> nn.Module:
    """Returns the model's text layers, without any vision tower."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns parameters and stored buffers. A tied tensor appears once, under its first name."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
