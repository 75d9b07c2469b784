"""What GPUs and models allow of the 16-bit formats. Nothing here needs torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# These models' activations exceed float16's range. vLLM refuses the same ones.
OVERFLOW_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2"}


def has_bfloat16(compute_capability: int) -> bool:
    """Returns False below 8.0, where torch emulates bfloat16 and vLLM refuses it. 0 is unknown."""
    return not 0 < compute_capability < 80


def bfloat16_refusal(gpu: str) -> str:
    return (
        f"bfloat16 needs compute capability 8.0, which the {gpu} lacks; "
        'set model.precision to "auto", "float16" or "float32"'
    )


def overflows_float16(config: "PreTrainedConfig") -> bool:
    return not OVERFLOW_FLOAT16.isdisjoint({config.model_type, config.get_text_config().model_type})
