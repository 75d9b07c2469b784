"""How many sequences of a model with recurrent layers fit into vLLM's cache.

Each running sequence takes a block for its recurrent state, however short it is. vLLM refuses to
start with a `max_num_seqs` above its number of blocks, which it learns only after it has loaded
the model. So this estimates it beforehand, from below.
"""

import torch
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import MambaSpec

# A layer's state is padded to a KV block, which grows in steps of up to this many tokens.
_BLOCK_ALIGNMENT = 128
# Activations and CUDA graphs may take this fraction of a GPU from the replica's share.
_WORKING_SHARE = 0.1


def _state_bytes(config: VllmConfig) -> int:
    """Returns the size of one sequence's state in one layer of one worker."""
    model = config.model_config
    kind, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
    if hasattr(kind, "get_mamba_specs_from_config"):
        return int(max(spec.page_size_bytes for spec in kind.get_mamba_specs_from_config(config)))
    shapes = kind.get_mamba_state_shape_from_config(config)
    dtypes = kind.get_mamba_state_dtype_from_config(config)
    return int(MambaSpec(shapes=shapes, dtypes=dtypes, block_size=1).page_size_bytes)


def gpu_cache_bytes(memory: int, share: float, weights: float) -> float:
    """Returns the bytes left for the cache of a worker with this share of a GPU's memory."""
    spare = share * memory - weights
    return max(spare - _WORKING_SHARE * memory, spare / 2)


def cache_bytes(config: VllmConfig, parameters: int, device: torch.device) -> float:
    """Returns the size of one worker's cache. `parameters` counts those of all workers."""
    cache, workers = config.cache_config, config.parallel_config.world_size
    return cache.kv_cache_memory_bytes or gpu_cache_bytes(
        torch.cuda.get_device_properties(device).total_memory,
        cache.gpu_memory_utilization,
        parameters * config.model_config.dtype.itemsize / workers,
    )


def max_sequences(config: VllmConfig, cache: float) -> int:
    """Returns how many sequences can each have a block in every layer, within `cache` bytes."""
    model, parallel = config.model_config, config.parallel_config
    token = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    block = _state_bytes(config) + token * max(_BLOCK_ALIGNMENT, config.cache_config.block_size)
    return max(1, int(cache / (model.get_num_layers(parallel) * block)))
