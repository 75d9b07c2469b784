"""Which engine to start."""

import asyncio
from importlib.util import find_spec

from transformers import PreTrainedConfig

from quartet.errors import InputError, summary
from quartet.models.device import local_device
from quartet.v1 import rollout_pb2
from quartet_rollout.engine import Engine
from quartet_rollout.torch_engine.engine import TorchEngine


def _why_not_vllm(request: rollout_pb2.RolloutServiceLoadRequest, config: PreTrainedConfig) -> str:
    if request.model.four_bit:
        return "vLLM has no 4-bit NormalFloat weights"
    if find_spec("vllm") is None:
        return "vLLM is not installed"
    try:
        from quartet_rollout.vllm_engine.engine import obstacle
    except ImportError as error:
        return f"vLLM cannot be imported ({summary(error)})"
    return obstacle(request.model, config, local_device())


async def start_engine(
    request: rollout_pb2.RolloutServiceLoadRequest, config: PreTrainedConfig
) -> tuple[Engine, rollout_pb2.RolloutServiceLoadResponse]:
    reason = ""
    if request.engine != rollout_pb2.ENGINE_TORCH:
        reason = await asyncio.to_thread(_why_not_vllm, request, config)
    if reason and request.engine == rollout_pb2.ENGINE_VLLM:
        raise InputError(f'{reason}; set rollout.engine to "torch" or "auto"')
    divided = max(request.tensor_parallel, request.pipeline_parallel) > 1
    if (reason or request.engine == rollout_pb2.ENGINE_TORCH) and (
        divided or request.speculative_tokens
    ):
        raise InputError(
            "rollout.tensor_parallel, pipeline_parallel and speculate need vLLM, "
            f"but {reason or 'rollout.engine is torch'}"
        )
    engine: Engine
    if reason or request.engine == rollout_pb2.ENGINE_TORCH:
        engine, taken = await TorchEngine.start(request), rollout_pb2.ENGINE_TORCH
    else:
        from quartet_rollout.vllm_engine.engine import VllmEngine

        engine, taken = await VllmEngine.start(request), rollout_pb2.ENGINE_VLLM
    return engine, rollout_pb2.RolloutServiceLoadResponse(
        engine=taken, engine_reason=reason, devices=engine.devices
    )
