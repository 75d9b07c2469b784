"""The `vllm` engine: AsyncLLM, with token ids in and out."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from google.protobuf import json_format
from transformers import PreTrainedConfig
from vllm import AsyncEngineArgs, ModelRegistry, SamplingParams
from vllm.config import WeightTransferConfig
from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)
from vllm.inputs.engine import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from quartet.errors import DamagedError, QuartetError
from quartet.models.device import describe, dtype_for, local_device
from quartet.v1 import rollout_pb2, types_pb2
from quartet.weights.manifest import REFUSED
from quartet_rollout.engine import Group, Response, Sampling, Truncation
from quartet_rollout.vllm_plugin import BACKEND

# On a CPU, vLLM would otherwise compile for minutes and claim most of the host's memory.
_CPU_ARGUMENTS = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30, "block_size": 32}


def obstacle(config: PreTrainedConfig, device: torch.device) -> str:
    """Why vLLM cannot run this model here, or nothing if it can."""
    if current_platform.device_type != device.type:
        return f"the installed vLLM has no {device.type.upper()} kernels"
    if not set(config.architectures or ()) & set(ModelRegistry.get_supported_archs()):
        return f"vLLM has no implementation of {config.model_type}"
    return ""


class VllmEngine:
    def __init__(self, request: rollout_pb2.RolloutServiceLoadRequest) -> None:
        device = local_device()
        self.device = describe(device)
        self._model = request.model.name
        self._truncation = Truncation.of(request)
        self._ids = itertools.count()
        if device.type == "cpu":
            # As on one GPU, the model then runs in the engine's own process.
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        arguments = AsyncEngineArgs(
            model=request.model.name,
            dtype=str(dtype_for(request.model.precision, device)).removeprefix("torch."),
            max_model_len=request.max_length,
            return_sampling_mask=self._truncation is not None,
            generation_config="vllm",
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            disable_log_stats=True,
            weight_transfer_config=WeightTransferConfig(backend=BACKEND),
            **(
                _CPU_ARGUMENTS
                if device.type == "cpu"
                else {
                    "gpu_memory_utilization": request.gpu_memory_fraction,
                    "hf_overrides": {"head_dtype": "float32"},
                }
            ),
        )
        # This context has the batch limits for throughput; by default it runs 128 samples at once.
        self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)

    @classmethod
    async def start(cls, request: rollout_pb2.RolloutServiceLoadRequest) -> Self:
        return await asyncio.to_thread(cls, request)

    async def generate(
        self, groups: Sequence[Group], sampling: Sampling
    ) -> AsyncGenerator[list[Response], None]:
        ended: asyncio.Queue[asyncio.Task[Response]] = asyncio.Queue()
        tasks = [
            asyncio.create_task(self._sample(position, index, group, sampling))
            for position, group in enumerate(groups)
            for index in range(len(group.seeds))
        ]
        for task in tasks:
            task.add_done_callback(ended.put_nowait)
        remaining = len(tasks)
        try:
            while remaining:
                done = [await ended.get(), *(ended.get_nowait() for _ in range(ended.qsize()))]
                remaining -= len(done)
                yield [task.result() for task in done]
        finally:
            for task in tasks:
                task.cancel()

    async def _sample(
        self, position: int, index: int, group: Group, sampling: Sampling
    ) -> Response:
        temperature, cut = sampling.temperature, self._truncation or Truncation(0, 1.0)
        if self._truncation and not temperature:
            # vLLM reports kept tokens only above temperature 0.
            temperature, cut = 1.0, Truncation(1, 1.0)
        parameters = SamplingParams(
            temperature=temperature,
            top_k=cut.top_k,
            top_p=cut.top_p,
            stop=list(sampling.stop_strings),
            skip_special_tokens=False,
            seed=group.seeds[index],
            max_tokens=group.max_new_tokens,
            stop_token_ids=list(sampling.stop_token_ids),
            ignore_eos=True,
            logprobs=0,
            flat_logprobs=True,
            detokenize=bool(sampling.stop_strings),
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt = tokens_input(group.prompt.tolist())
        results = [r async for r in self._llm.generate(prompt, parameters, str(next(self._ids)))]
        output = results[-1].outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise QuartetError(f"vLLM ended a sample early: {output.finish_reason}")
        logprobs = np.array(output.logprobs.logprobs, "<f4")
        # Until the first update, the weights have vLLM's own label.
        labels = [(span.start, span.version) for span in output.weight_versions]
        versions = [(start, int(label) if label.isdecimal() else 0) for start, label in labels]
        kept = output.sampling_mask.token_ids if self._truncation else ()
        return Response(
            position, index, np.array(output.token_ids, "<i4"), logprobs, versions, kept
        )

    async def join_route(self, route: types_pb2.Route, index: int) -> None:
        route_json = json_format.MessageToJson(route)
        membership = {"model": self._model, "route_json": route_json, "index": index}
        with _worker_errors():
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(membership))

    async def receive_weights(self, version: int) -> None:
        # The pause drops the prefix cache, and running samples are computed again on resuming.
        await self._llm.pause_generation(mode="keep", clear_cache=True)
        try:
            await self._llm.start_weight_update()
            with _worker_errors():
                await self._llm.update_weights(WeightTransferUpdateRequest({"version": version}))
            await self._llm.finish_weight_update(str(version))
        except Exception:
            await self._llm.pause_generation(mode="abort")
            raise
        await self._llm.resume_generation()

    def close(self) -> None:
        self._llm.shutdown()


@contextlib.contextmanager
def _worker_errors() -> Iterator[None]:
    """Only an exception's text comes back from vLLM's worker, so its type is found from that."""
    try:
        yield
    except Exception as error:
        if REFUSED in str(error):
            raise DamagedError(str(error)[str(error).index(REFUSED) :]) from error
        raise
