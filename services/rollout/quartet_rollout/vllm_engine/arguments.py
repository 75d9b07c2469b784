"""Building vLLM's config from a Load request."""

import json
from typing import Any, get_args

import torch
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig, WeightTransferConfig
from vllm.config.lora import MaxLoRARanks
from vllm.usage.usage_lib import UsageContext

from quartet.errors import InputError, summary
from quartet.images import MOST_IMAGES
from quartet.layouts import engine_arguments_obstacle
from quartet.models.device import dtype_for
from quartet.pretrained import source_of
from quartet.remote_code import is_trusted
from quartet.v1 import rollout_pb2
from quartet_rollout.vllm_engine import hybrid
from quartet_rollout.vllm_engine.names import whole_skeleton
from quartet_rollout.vllm_plugin import BACKEND

# This context has the batch limits for throughput; by default it runs 128 samples at once.
USAGE = UsageContext.LLM_CLASS
# On a CPU, vLLM would otherwise compile for minutes and claim most of the host's memory.
_CPU_ARGUMENTS = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30, "block_size": 32}


def workers_of(request: rollout_pb2.RolloutServiceLoadRequest) -> int:
    return (request.tensor_parallel or 1) * (request.pipeline_parallel or 1)


def model_of(name: str) -> dict[str, Any]:
    source = source_of(name)
    return {"model": source["pretrained_model_name_or_path"], "revision": source.get("revision")}


def _speculation(request: rollout_pb2.RolloutServiceLoadRequest) -> dict[str, Any]:
    method = {"method": "ngram"}
    if request.HasField("draft"):
        method = {"method": "draft_model", **model_of(request.draft.name)}
    return {
        **method,
        "num_speculative_tokens": request.speculative_tokens,
        # This keeps the policy's distribution, and its log-probabilities are the ones reported.
        "rejection_sample_method": "standard",
    }


def _user_arguments(request: rollout_pb2.RolloutServiceLoadRequest) -> dict[str, Any]:
    try:
        arguments: dict[str, Any] = json.loads(request.engine_args_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError("engine_args_json is not JSON") from error
    if obstacle := engine_arguments_obstacle(arguments):
        raise InputError(obstacle)
    return arguments


def _engine_arguments(
    request: rollout_pb2.RolloutServiceLoadRequest, device: torch.device, rank: int, **derived: int
) -> AsyncEngineArgs:
    arguments: dict[str, Any] = {"enable_prefix_caching": True, **derived}
    if device.type == "cpu":
        if request.speculative_tokens:
            raise InputError("vLLM cannot speculate on a CPU; leave out rollout.speculate")
        arguments |= _CPU_ARGUMENTS
    else:
        if (workers := workers_of(request)) > (gpus := torch.cuda.device_count()):
            raise InputError(f"the replica needs --gpus {workers}, but was started with {gpus}")
        arguments |= {
            "gpu_memory_utilization": request.gpu_memory_fraction,
            "hf_overrides": {"head_dtype": "float32"},
            "enable_sleep_mode": request.sleeps,
        }
    if request.model.sees:
        arguments["limit_mm_per_prompt"] = {"image": MOST_IMAGES, "video": 0, "audio": 0}
    else:
        # A vision tower is then neither loaded nor given room for images.
        arguments["language_model_only"] = True
    if rank:
        ranks = [allowed for allowed in get_args(MaxLoRARanks) if allowed >= rank]
        if not ranks:
            raise InputError(f'vLLM takes no adapter of rank {rank}; set rollout.engine = "torch"')
        arguments |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": ranks[0]}
    tokenizer = source_of(request.model.name, "tokenizer_config.json")
    return AsyncEngineArgs(
        **model_of(request.model.name),
        tokenizer=tokenizer["pretrained_model_name_or_path"],
        tokenizer_revision=tokenizer.get("revision"),
        trust_remote_code=is_trusted(),
        dtype=str(dtype_for(request.model.precision, device)).removeprefix("torch."),
        max_model_len=request.max_length,
        tensor_parallel_size=request.tensor_parallel or 1,
        pipeline_parallel_size=request.pipeline_parallel or 1,
        speculative_config=_speculation(request) if request.speculative_tokens else None,
        return_sampling_mask=bool(request.top_k),
        generation_config="vllm",
        logprobs_mode="processed_logprobs",
        disable_log_stats=True,
        weight_transfer_config=WeightTransferConfig(backend=BACKEND),
        **arguments | _user_arguments(request),
    )


def _checked(arguments: AsyncEngineArgs) -> VllmConfig:
    try:
        return arguments.create_engine_config(USAGE)
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"vLLM refuses these settings: {summary(error)}") from error


def engine_config(
    request: rollout_pb2.RolloutServiceLoadRequest, device: torch.device, rank: int = 0
) -> VllmConfig:
    """`rank` is the largest in the model's adapter, if it has one."""
    config = _checked(_engine_arguments(request, device, rank))
    if not (config.model_config.is_hybrid or config.model_config.is_attention_free):
        return config
    models = filter(None, (request.model.name, request.draft.name))
    parameters = sum(whole_skeleton(name).num_parameters() for name in models)
    limit = hybrid.max_sequences(config, hybrid.cache_bytes(config, parameters, device))
    # vLLM derives other settings from this one, so the config is made again.
    limit = min(limit, config.scheduler_config.max_num_seqs)
    return _checked(_engine_arguments(request, device, rank, max_num_seqs=limit))
