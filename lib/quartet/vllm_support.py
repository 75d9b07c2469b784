"""Which models vLLM can serve. The planner and the replica both decide by this.

The planner may run where vLLM is not installed, so vllm_models.txt lists the architectures of the
pinned release, with `lora` after each that takes an adapter.
"""

import functools
import re
from collections.abc import Sequence
from importlib import resources

from transformers import PreTrainedConfig

from quartet.precision import overflows_float16
from quartet.quantization import stored_format, uses_bitsandbytes
from quartet.saved_adapter import EMBEDDING, OUTPUT, SavedAdapter

NOT_INSTALLED = "vLLM is not installed"
_TOWER = r"vis(ion|ual)|audio|projector|connector"


@functools.cache
def architectures() -> dict[str, bool]:
    """Maps each architecture that vLLM implements to whether it takes an adapter."""
    lines = resources.files("quartet").joinpath("vllm_models.txt").read_text().splitlines()
    return {line.split()[0]: line.endswith(" lora") for line in lines}


def adapter_obstacle(
    saved: SavedAdapter | None, targets: Sequence[str], whole_modules: Sequence[str], *, sees: bool
) -> str:
    """Returns what an adapter has besides low-rank changes to the blocks' linear layers, or "".

    A `saved` adapter goes by its tensors, and a new one by its settings.
    """
    if saved:
        # A replica that takes no images leaves out the towers, and the adapter's part in them.
        keys = [key for key in saved.shapes if sees or not re.search(_TOWER, key)]
        targets = [key.partition(".lora_")[0] for key in keys if ".lora_" in key]
        whole_modules = [key for key in keys if ".lora_" not in key]
        if saved.tokens:
            return "vLLM takes no adapter that trains tokens' rows"
    other = rf"({EMBEDDING}|{OUTPUT})$|(^|\.)(experts|gate|router|wpe)(\.|$)|{_TOWER}"
    if found := [target for target in targets if re.search(other, target)]:
        return f"Quartet gives vLLM adapters only for the blocks' linear layers, not for {found[0]}"
    if whole_modules:
        return f"vLLM takes no adapter that replaces whole weights, such as {whole_modules[0]}"
    return ""


def model_obstacle(
    config: PreTrainedConfig,
    precision: str,
    *,
    cuda: bool,
    adapter: bool,
    four_bit: bool,
    new_tokens: bool = False,
    trained_tokens: bool = False,
) -> str:
    """Returns why vLLM cannot serve this model, or "". `precision` must not be `auto`."""
    kind, known = config.model_type, architectures()
    implemented = [name for name in config.architectures or () if name in known]
    if four_bit:
        return "vLLM has no 4-bit NormalFloat weights"
    if new_tokens:
        return "vLLM cannot add model.special_tokens to a model"
    if trained_tokens:
        return "vLLM takes no adapter that trains tokens' rows, and model.lora_tokens is not []"
    if uses_bitsandbytes(config):
        return f"vLLM does not read {stored_format(config)} weights"
    if not config.architectures:
        return "vLLM needs the model's config.json to name its `architectures`"
    if not implemented:
        return f"vLLM has no implementation of {kind}"
    if adapter and not known[implemented[0]]:
        return f"vLLM takes no adapter for {kind}"
    if adapter and cuda and precision == "float32":
        return "on a GPU, vLLM takes no adapter in float32"
    if precision == "float16" and overflows_float16(config):
        return f"vLLM does not run {kind} in float16"
    has_gated_delta_net = hasattr(config.get_text_config(), "linear_num_key_heads")
    if has_gated_delta_net and precision != "bfloat16" and not (cuda and precision == "float16"):
        return f"vLLM has no {precision} kernels for the linear attention of {kind}"
    return ""


def engine_refusal(obstacle: str, *, chosen: bool, needed: bool) -> str:
    """Returns why the `torch` engine cannot replace a vLLM that has this obstacle, or ""."""
    if obstacle and chosen:
        return f'{obstacle}; set rollout.engine to "torch" or "auto"'
    if obstacle and needed:
        return f"rollout.tensor_parallel, pipeline_parallel and speculate need vLLM, but {obstacle}"
    return ""


def draft_obstacle(policy: PreTrainedConfig, draft: PreTrainedConfig) -> str:
    """Returns why a draft model does not fit. Qwen2.5's sizes pad one vocabulary differently."""
    needed, actual = (config.get_text_config().vocab_size for config in (policy, draft))
    if actual != needed:
        return (
            f"the draft model has a vocab_size of {actual}, and vLLM needs the policy's {needed}; "
            'set rollout.speculate to a model that has it, or to "ngram"'
        )
    return ""
