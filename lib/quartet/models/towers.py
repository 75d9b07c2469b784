"""A multimodal model's text part, and its towers for images and sound.

For some models, such as Qwen3.5 and Llama 4, transformers has a class for the text part alone. Its
tensors have other names than in the whole model.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)


def whole_class(config: PreTrainedConfig) -> Any:
    """Returns the auto class that loads a language model with its towers, if it has any."""
    has_tower = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM


def _prefixes(model: PreTrainedModel) -> list[str]:
    """Returns the name prefixes of the text layers and of any output layer."""
    names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
    layers = names[model.get_input_embeddings()].rpartition(".")[0]
    output = model.get_output_embeddings()
    return [f"{layers}."] if output is None else [f"{layers}.", f"{names[output]}."]


def renaming(part: PreTrainedModel, whole: PreTrainedModel) -> Callable[[str], str]:
    """Returns a map from a tensor's name in `part`, or its adapter, to that in the whole model."""
    same = type(part) is type(whole)
    moves = [] if same else list(zip(_prefixes(part), _prefixes(whole), strict=False))

    def rename(name: str) -> str:
        moved = (new + name.removeprefix(old) for old, new in moves if name.startswith(old))
        return next(moved, name)

    return rename
