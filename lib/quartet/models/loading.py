"""Loading a transformers model strictly, with dropout off."""

import logging
import re
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation

from quartet.errors import InputError, lacks_memory, summary
from quartet.models.device import dtype_for
from quartet.models.new_tokens import add_new_tokens
from quartet.pretrained import load_config, source_of
from quartet.v1 import types_pb2

log = logging.getLogger(__name__)

# As in QLoRA (arXiv 2305.14314).
FOUR_BIT: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": True}
# transformers computes in these formats with kernels from the hub, and can convert only some.
_CONVERTED_FORMATS, _REFUSED_FORMATS = {"fp8", "mxfp4", "mxfp8"}, {"eetq", "metal", "nvfp4"}


def _avoid_hub_quantization(config: PreTrainedConfig, name: str) -> None:
    for part in (config, config.get_text_config(decoder=True)):
        quantization = getattr(part, "quantization_config", None) or {}
        method = quantization.get("quant_method")
        if method in _REFUSED_FORMATS:
            raise InputError(
                f"{name} is stored as {method}, which needs a kernel from the hub; "
                "use the model's unquantized weights"
            )
        if method in _CONVERTED_FORMATS:
            quantization["dequantize"] = True


def from_pretrained(
    auto_class: Any, name: str, new_head: Mapping[str, Any], **options: Any
) -> PreTrainedModel:
    """The model stays in eval mode for good: dropout would make the first ratio differ from 1.

    With `new_head`, which is settings for its config, weights outside its layers may be missing.
    """
    config = load_config(name)
    config.update(dict(new_head))
    _avoid_hub_quantization(config, name)
    if head := vars(config).pop("stored_head", None):
        options["key_mapping"] = {rf"^{re.escape(head)}\.": "score."}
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
        raise InputError(f"cannot load the model {name}: {summary(error)}") from error
    layers = f"{model.base_model_prefix}." if new_head else ""
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(layers)):
        raise InputError(
            f"{name} has no weights for {', '.join(missing[:4])}, which a "
            f"{type(model).__name__} needs; they would start at random"
        )
    if head:
        # Or an export would get the old name back.
        model._weight_conversions = None
    for module in list(model.modules()):
        for key, child in module.named_children():
            if isinstance(child, NewGELUActivation):
                # The same formula as one kernel in place of eight.
                setattr(module, key, nn.GELU(approximate="tanh"))
    return cast(PreTrainedModel, model.eval())


def load_model(
    auto_class: Any,
    spec: types_pb2.ModelSpec,
    device: torch.device,
    new_head: Mapping[str, Any] = {},
    *,
    spread: bool = False,
) -> PreTrainedModel:
    """Without its adapter. With `spread`, its layers are divided among all the visible GPUs."""
    options: dict[str, Any] = {"dtype": dtype_for(spec.precision, device), "device_map": device}
    if spread and torch.cuda.device_count() > 1:
        options["device_map"] = "balanced"
    if spec.four_bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=FOUR_BIT["quant_type"],
            bnb_4bit_use_double_quant=FOUR_BIT["compress_statistics"],
            bnb_4bit_compute_dtype=options["dtype"],
        )
    model = from_pretrained(auto_class, spec.name, new_head, **options)
    if any(parameter.is_meta for parameter in model.parameters()):
        # What "balanced" cannot place, it leaves on the host.
        raise MemoryError
    for parameter in model.parameters():
        parameter.data = parameter.contiguous()
    for module in model.modules() if spec.four_bit else ():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # On such a CPU, bitsandbytes would repack it for a kernel that has no backward pass.
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
    add_new_tokens(model, spec)
    log.info("loaded %s as %s in %s", spec.name, type(model).__name__, model.dtype)
    return model


def text_part(model: PreTrainedModel) -> nn.Module:
    """Its layers, without any vision tower."""
    return model.get_decoder() if hasattr(model.config, "vision_config") else model.base_model


def named_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and stored buffers. A tied tensor appears once, under its first name."""
    first: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())
