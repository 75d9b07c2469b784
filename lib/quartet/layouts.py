"""Which ways of dividing a model its config allows. Nothing here needs torch."""

from typing import TYPE_CHECKING

# A config is checked against the list below, before anything slow is imported.
if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_STYLES = {"colwise", "rowwise", "embedding_rowwise", "replicated_with_grad_allreduce"}
# What a run may pass on to vLLM: none names code or a file, or changes what is sampled from.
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


def head_counts(config: "PreTrainedConfig") -> tuple[int, int]:
    """Of queries, and of keys and values."""
    heads = getattr(config, "num_attention_heads", 1)
    return heads, getattr(config, "num_key_value_heads", None) or heads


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
    if (heads := head_counts(config)[1]) % size:
        return f"train.tensor_parallel must divide {heads} key-value heads; use {_divisors(heads)}"
    return ""


def vllm_sizes(config: "PreTrainedConfig") -> list[int]:
    """The tensor-parallel sizes that vLLM takes."""
    heads, key_heads = head_counts(config)
    inner = (
        getattr(config, "moe_intermediate_size", 0) or getattr(config, "intermediate_size", 0) or 0
    )
    sizes = (size for size in range(1, heads + 1) if heads % size == inner % size == 0)
    return [size for size in sizes if key_heads % size == 0 or size % key_heads == 0]


def sequence_parallel_obstacle(config: "PreTrainedConfig", size: int, tensor_size: int) -> str:
    if (heads := head_counts(config)[0] // tensor_size) % size:
        return f"train.sequence_parallel must divide a rank's {heads} heads; use {_divisors(heads)}"
    return ""
