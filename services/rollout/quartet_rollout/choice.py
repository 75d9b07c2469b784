"""Choosing and starting an engine."""

import asyncio
from importlib.util import find_spec

from transformers import PreTrainedConfig

from quartet.errors import InputError, summary
from quartet.models.device import dtype_for, local_device
from quartet.pretrained import adapter_of, load_config
from quartet.v1 import rollout_pb2
from quartet.vllm_support import (
    NOT_INSTALLED,
    adapter_obstacle,
    draft_obstacle,
    engine_refusal,
    model_obstacle,
)
from quartet.vocabulary import Vocabulary
from quartet_rollout.engine import Engine
from quartet_rollout.torch_engine.engine import TorchEngine


def _why_not_vllm(request: rollout_pb2.RolloutServiceLoadRequest, config: PreTrainedConfig) -> str:
    spec, device = request.model, local_device()
    precision = str(dtype_for(spec.precision, device)).removeprefix("torch.")
    saved, adapter = adapter_of(spec.name), spec.adapter
    if reason := adapter_obstacle(saved, adapter.targets, adapter.whole_modules, sees=spec.sees):
        return reason
    if reason := model_obstacle(
        config,
        precision,
        cuda=device.type == "cuda",
        adapter=bool(saved or spec.HasField("adapter")),
        four_bit=spec.four_bit,
        new_tokens=bool(Vocabulary.of(spec.name, spec.special_tokens).new_tokens),
        trained_tokens=bool(spec.adapter.tokens),
    ):
        return reason
    if find_spec("vllm") is None:
        return NOT_INSTALLED
    try:
        from quartet_rollout.vllm_engine.engine import obstacle
    except ImportError as error:
        return f"vLLM cannot be imported ({summary(error)})"
    return obstacle(spec, device)


async def start_engine(
    request: rollout_pb2.RolloutServiceLoadRequest, config: PreTrainedConfig
) -> tuple[Engine, rollout_pb2.RolloutServiceLoadResponse]:
    if request.HasField("draft"):
        draft = await asyncio.to_thread(load_config, request.draft.name)
        if refusal := draft_obstacle(config, draft):
            raise InputError(refusal)
    reason, wants_torch = "", request.engine == rollout_pb2.ENGINE_TORCH
    if not wants_torch:
        reason = await asyncio.to_thread(_why_not_vllm, request, config)
    divided = max(request.tensor_parallel, request.pipeline_parallel) > 1
    if refusal := engine_refusal(
        "rollout.engine is torch" if wants_torch else reason,
        chosen=request.engine == rollout_pb2.ENGINE_VLLM,
        needed=divided or bool(request.speculative_tokens),
    ):
        raise InputError(refusal)
    engine: Engine
    if reason or wants_torch:
        engine, kind = await TorchEngine.start(request), rollout_pb2.ENGINE_TORCH
    else:
        from quartet_rollout.vllm_engine.engine import VllmEngine

        engine, kind = await VllmEngine.start(request), rollout_pb2.ENGINE_VLLM
    return engine, rollout_pb2.RolloutServiceLoadResponse(
        engine=kind, engine_reason=reason, devices=engine.devices
    )
