"""The quantized formats that a checkpoint can be stored in. Nothing here needs torch."""

from typing import Any

from transformers import PreTrainedConfig

FOUR_BIT, EIGHT_BIT = "bitsandbytes 4-bit", "bitsandbytes 8-bit"
# Loading converts these to the run's precision, since transformers would otherwise compute in them
# with kernels from the hub.
CONVERTED = {"fp8", "mxfp4", "mxfp8"}
_NEED_HUB_KERNELS = {"eetq", "metal", "nvfp4"}


def stored_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns the model's `quantization_config`, which is empty if the weights are unquantized."""
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), {})


def stored_format(config: PreTrainedConfig) -> str:
    """Returns the name of the quantized format, or "" if the weights are unquantized."""
    settings = stored_settings(config)
    if settings.get("load_in_4bit"):
        return FOUR_BIT
    if settings.get("load_in_8bit"):
        return EIGHT_BIT
    return str(settings.get("quant_method") or "an unnamed quantized format") if settings else ""


def uses_bitsandbytes(config: PreTrainedConfig) -> bool:
    return stored_format(config) in (FOUR_BIT, EIGHT_BIT)


def loading_obstacle(name: str, config: PreTrainedConfig, *, four_bit: bool) -> str:
    """Returns why only vLLM could load the model, or "". `four_bit` asks to quantize it."""
    stored, remedy = stored_format(config), "use the model's unquantized weights"
    if stored in _NEED_HUB_KERNELS:
        return f"{name} is stored as {stored}, which needs a kernel from the hub; {remedy}"
    if stored and stored not in {FOUR_BIT, EIGHT_BIT, *CONVERTED}:
        return f"{name} is stored as {stored}, which Quartet cannot load; {remedy}"
    if four_bit and stored not in ("", FOUR_BIT):
        return f"{name} is stored as {stored}, so model.four_bit cannot round it again; {remedy}"
    return ""


def training_obstacle(name: str, config: PreTrainedConfig, *, adapter: bool) -> str:
    """Returns why a model that can be loaded cannot be trained, or ""."""
    stored = stored_format(config)
    if stored == EIGHT_BIT:
        # This format rounds activations too, in a way that depends on the rest of the batch.
        return f"{name} is stored as {stored}, which cannot be trained; use plain or 4-bit weights"
    if stored == FOUR_BIT and not adapter:
        return f"{name} is stored as {stored}, so training it needs model.lora_rank, such as 16"
    return ""
