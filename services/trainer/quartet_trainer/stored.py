"""A pretrained model that is read one tensor at a time, and never held whole."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from transformers import PreTrainedModel

from quartet.models.bitsandbytes_layers import make_skeleton_plain, plain_weight
from quartet.models.loading import from_pretrained
from quartet.pretrained import adapter_of, load_config
from quartet.quantization import stored_format

# Without this variable, transformers would read ahead, as far as the whole model.
_SERIAL_LOAD_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"
_SAMPLED_VALUES = 256


@dataclass(frozen=True)
class StoredModel:
    kind: Any  # one of transformers' auto classes
    name: str
    dtype: torch.dtype
    new_head: Mapping[str, Any] = field(default_factory=dict)

    def skeleton(self) -> PreTrainedModel:
        """Returns the model with real buffers, and with its parameters on the meta device."""
        return self.stream(lambda name, value: None)

    def stream(self, on_weight: Callable[[str, Tensor], None]) -> PreTrainedModel:
        """Calls `on_weight` with each parameter as transformers loads it. Returns the skeleton.

        A tied parameter may come under either name, or both. Quantized ones come dequantized.
        For an adapter, they are its base model's.
        """
        parents: dict[nn.Module, tuple[nn.Module, str]] = {}
        failures: list[Exception] = []
        samples: dict[str, Tensor] = {}
        is_quantized = bool(stored_format(load_config(self.name)))
        base, head = self.name, dict(self.new_head)
        if saved := adapter_of(self.name):
            base, head = saved.base, saved.head | head

        def on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if child is not None:
                parents[child] = parent, name

        def on_parameter(module: nn.Module, name: str, value: nn.Parameter) -> Any:
            if value.is_meta:
                return None
            weight = plain_weight(module, value, self.dtype)
            if is_quantized and name == "weight":
                weight = weight.to(self.dtype)
            while module in parents:
                module, outer = parents[module]
                name = f"{outer}.{name}"
            samples[name] = weight.flatten()[:: weight.numel() // _SAMPLED_VALUES + 1].clone()
            try:
                on_weight(name, weight)
            except Exception as error:
                failures.append(error)
                raise
            placeholder = nn.Parameter(value.data.to("meta"), value.requires_grad)
            placeholder._is_hf_initialized = True  # type: ignore[attr-defined]
            return placeholder

        with contextlib.ExitStack() as stack:
            stack.enter_context(modules.register_module_module_registration_hook(on_module))
            stack.enter_context(modules.register_module_parameter_registration_hook(on_parameter))
            os.environ[_SERIAL_LOAD_VARIABLE] = "1"
            stack.callback(os.environ.pop, _SERIAL_LOAD_VARIABLE)
            try:
                model = from_pretrained(self.kind, base, head, dtype=self.dtype)
            except Exception:
                if failures:
                    raise failures[0] from None
                raise
        make_skeleton_plain(model)
        # transformers ties two stored copies if they are equal, which it cannot see in a skeleton.
        for copy, source in model.all_tied_weights_keys.items():
            if {copy, source} <= samples.keys() and samples[copy].equal(samples[source]):
                owner, _, key = copy.rpartition(".")
                setattr(model.get_submodule(owner), key, model.get_parameter(source))
        return model
