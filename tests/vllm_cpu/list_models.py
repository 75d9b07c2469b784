"""Prints lib/quartet/vllm_models.txt from the installed vLLM. Run it when vLLM's pin changes."""

from vllm import ModelRegistry
from vllm.model_executor.models import registry, supports_lora


def architectures():
    """Those that vLLM can generate text with."""
    tables = (
        registry._TEXT_GENERATION_MODELS,
        registry._MULTIMODAL_MODELS,
        registry._TRANSFORMERS_SUPPORTED_MODELS,
    )
    return sorted({name for table in tables for name in table})


def takes_adapter(architecture):
    """A class that cannot be imported on a CPU is let through, for vLLM itself to refuse."""
    kind = ModelRegistry._try_load_model_cls(architecture)
    return kind is None or supports_lora(kind)


if __name__ == "__main__":
    for name in architectures():
        print(name + " lora" * takes_adapter(name))
