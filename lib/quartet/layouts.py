"""Which ways of dividing a model its config allows. Nothing here needs torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from quartet.attention_limits import gated_delta_layers

# A config is checked against the list below, before anything slow is imported.
if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_STYLES = {"colwise", "rowwise", "embedding_rowwise", "replicated_with_grad_allreduce"}
# A run may pass these on to vLLM. None names code or a file, or changes what is sampled from.
ENGINE_ARGUMENTS: dict[str, type] = {
    "async_scheduling": bool,
    "block_size": int,
    "cpu_offload_gb": float,
    "disable_cascade_attn": bool,
    "disable_custom_all_reduce": bool,
    "enable_chunked_prefill": bool,
    "enable_expert_parallel": bool,
    "enable_prefix_caching": bool,
    "enforce_eager": bool,
    "kv_cache_memory_bytes": int,
    "long_prefill_token_threshold": int,
    "max_cudagraph_capture_size": int,
    "max_num_batched_tokens": int,
    "max_num_seqs": int,
}


def engine_arguments_obstacle(arguments: object) -> str:
    if not isinstance(arguments, dict):
        return "the engine's arguments must be a table"
    for name, value in arguments.items():
        if (kind := ENGINE_ARGUMENTS.get(name)) is None:
            return f"rollout.engine_args cannot hold {name}; it takes {', '.join(ENGINE_ARGUMENTS)}"
        if type(value) not in (kind, int if kind is float else kind) or value < 0:
            wanted = "true or false" if kind is bool else "a number that is not negative"
            return f"rollout.engine_args.{name} should be {wanted}"
    return ""


@dataclass(frozen=True)
class Heads:
    """Describes the attention heads of one layer."""

    queries: int
    keys: int  # There are as many value heads.
    size: int  # This is `head_dim`, which under latent attention is only a key's rotary part.
    key_size: int  # This is a key's size as the kernel gets it.
    value_size: int


def heads_by_layer(config: "PreTrainedConfig") -> list[Heads]:
    """Returns each layer's heads. Gemma 4's global layers have fewer and larger ones."""
    layers = []
    for layer in config.per_layer_config:
        queries = getattr(layer, "num_attention_heads", 1)
        keys = getattr(layer, "num_key_value_heads", None) or queries
        size = getattr(layer, "head_dim", None) or layer.hidden_size // queries
        key_size = getattr(layer, "qk_head_dim", None) or size
        value_size = getattr(layer, "v_head_dim", None) or size
        layers.append(Heads(queries, keys, size, key_size, value_size))
    return layers


def _divisors(count: int) -> str:
    return ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)


def tensor_parallel_obstacle(config: "PreTrainedConfig", size: int) -> str:
    if size == 1:
        return ""
    styles = set((config.base_model_tp_plan or {}).values())
    if "colwise" not in styles or styles - _STYLES:
        return (
            f"AutoTP cannot divide a {config.model_type}; set train.tensor_parallel = 1, and shard "
            "it with train.zero_stage = 3"
        )
    heads = math.gcd(*(layer.keys for layer in heads_by_layer(config)))
    if heads % size:
        return f"train.tensor_parallel must divide {heads} key-value heads; use {_divisors(heads)}"
    return ""


def vllm_sizes(config: "PreTrainedConfig") -> list[int]:
    layers = set(heads_by_layer(config))
    heads = math.gcd(*(layer.queries for layer in layers))
    inner = (
        getattr(config, "moe_intermediate_size", 0) or getattr(config, "intermediate_size", 0) or 0
    )
    # Gemma 3n has one for each layer.
    inner = math.gcd(*inner) if isinstance(inner, list) else inner
    sizes = (size for size in range(1, heads + 1) if heads % size == inner % size == 0)
    return [
        size
        for size in sizes
        if all(layer.keys % size == 0 or size % layer.keys == 0 for layer in layers)
    ]


def sequence_parallel_obstacle(config: "PreTrainedConfig", size: int, tensor_size: int) -> str:
    if size > 1 and gated_delta_layers(config):
        return (
            f"a {config.model_type} has gated-delta layers, whose sequences cannot be divided "
            "among ranks; set train.sequence_parallel = 1"
        )
    heads = math.gcd(*(layer.queries for layer in heads_by_layer(config))) // tensor_size
    if heads % size:
        return f"train.sequence_parallel must divide a rank's {heads} heads; use {_divisors(heads)}"
    return ""
