"""The `vllm` engine: AsyncLLM, with token ids in and out."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from google.protobuf import json_format
from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)
from vllm.inputs.engine import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from quartet.errors import DamagedError, InputError, QuartetError, StateError
from quartet.images import Processor, open_images
from quartet.models.device import describe, local_device
from quartet.pretrained import adapter_of
from quartet.v1 import rollout_pb2, types_pb2
from quartet.weights.manifest import REFUSED
from quartet_rollout.engine import Group, Response, Sampling, Truncation
from quartet_rollout.vllm_engine import adapter
from quartet_rollout.vllm_engine.adapter import AdapterReceiver
from quartet_rollout.vllm_engine.arguments import USAGE, engine_config, model_of, workers_of
from quartet_rollout.vllm_engine.failures import Failures


def obstacle(spec: types_pb2.ModelSpec, device: torch.device) -> str:
    """Returns why the installed vLLM cannot serve an otherwise supported model, or ""."""
    if current_platform.device_type != device.type:
        return f"the installed vLLM has no {device.type.upper()} kernels"
    if spec.sees and device.type == "cpu" and ModelConfig(**model_of(spec.name)).is_mm_prefix_lm:
        return "on a CPU, vLLM would not let an image's tokens see each other"
    return ""


class VllmEngine:
    def __init__(self, request: rollout_pb2.RolloutServiceLoadRequest) -> None:
        device = local_device()
        self._model = spec = request.model
        has_adapter = spec.HasField("adapter") or adapter_of(spec.name)
        self._adapter = AdapterReceiver(spec) if has_adapter else None
        config = engine_config(request, device, self._adapter.rank if self._adapter else 0)
        workers = workers_of(request)
        devices = [torch.device(device.type, worker) for worker in range(workers)]
        self.devices = list(map(describe, [adapter.DEVICE] if self._adapter else devices))
        if spec.sees:
            Processor(spec.name).default_to_pillow()
        self._reports_kept: bool = config.model_config.return_sampling_mask
        self._ids = itertools.count()
        self._asleep: list[str] = []  # These are vLLM's tags: "weights" and "kv_cache".
        self._waking = asyncio.Lock()
        if device.type == "cpu":
            # As on one GPU, a single worker then runs in the engine's own process.
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(workers > 1))
        self._failures = Failures()
        with self._failures.starting():
            self._llm = AsyncLLM.from_vllm_config(
                config, usage_context=USAGE, disable_log_stats=True
            )

    @classmethod
    async def start(cls, request: rollout_pb2.RolloutServiceLoadRequest) -> Self:
        return await asyncio.to_thread(cls, request)

    async def generate(
        self, groups: Sequence[Group], sampling: Sampling
    ) -> AsyncGenerator[list[Response], None]:
        # Reporting kept tokens is fixed when vLLM starts. With it, vLLM refuses a request that
        # has no top-k. Without it, a trainer could not renormalise over the kept tokens.
        if self._reports_kept != (sampling.truncation is not None):
            raise InputError(
                "vLLM can change top_k and top_p for a request, but cannot turn top_k on or off, "
                f"and this model was loaded {'with' if self._reports_kept else 'without'} it; "
                'change rollout.top_k, or set rollout.engine = "torch"'
            )
        await self._wake("weights", "kv_cache")
        images = await asyncio.to_thread(lambda: [open_images(group.images) for group in groups])
        ended: asyncio.Queue[asyncio.Task[Response]] = asyncio.Queue()
        tasks = [
            asyncio.create_task(self._sample(position, index, group, images[position], sampling))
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
        self, position: int, index: int, group: Group, images: Sequence[Any], sampling: Sampling
    ) -> Response:
        temperature, truncation = sampling.temperature, sampling.truncation or Truncation(0, 1.0)
        if sampling.truncation and not temperature:
            # vLLM reports kept tokens only above temperature 0.
            temperature, truncation = 1.0, Truncation(1, 1.0)
        parameters = SamplingParams(
            temperature=temperature,
            top_k=truncation.top_k,
            top_p=truncation.top_p,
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
        prompt: Any = tokens_input(group.prompt.tolist())
        if images:
            prompt = {"prompt_token_ids": group.marked_ids, "multi_modal_data": {"image": images}}
        lora = self._adapter.request if self._adapter else None
        stream = self._llm.generate(prompt, parameters, str(next(self._ids)), lora_request=lora)
        with self._failures.running():
            result = [result async for result in stream][-1]
        if images and result.prompt_token_ids != group.prompt.tolist():
            raise InputError('vLLM gives an image other tokens; set rollout.engine = "torch"')
        output, prefilled = result.outputs[0], len(group.prompt) - (result.num_cached_tokens or 0)
        if output.finish_reason == "abort":
            raise StateError("an update of the weights failed while it was sampling")
        if output.finish_reason not in ("stop", "length"):
            raise QuartetError(f"vLLM ended a sample early: {output.finish_reason}")
        logprobs = np.array(output.logprobs.logprobs, "<f4")
        # Until the first update, the weights have vLLM's own label.
        labels = [(span.start, span.version) for span in output.weight_versions]
        versions = [(start, int(label) if label.isdecimal() else 0) for start, label in labels]
        kept = output.sampling_mask.token_ids if sampling.truncation else ()
        ids = np.array(output.token_ids, "<i4")
        return Response(position, index, ids, logprobs, versions, kept, prefilled)

    async def join_route(self, workers: Sequence[rollout_pb2.Membership]) -> None:
        if self._adapter:
            await asyncio.to_thread(self._adapter.join_route, workers[0])
            return
        model, *memberships = map(json_format.MessageToJson, [self._model, *workers])
        init_info = {"model": model, "workers": memberships}
        with _worker_errors():
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info))

    async def receive_weights(self, version: int) -> None:
        await self._wake("weights")
        if not self._asleep:
            # The pause drops the prefix cache, and running samples are computed again on resuming.
            await self._llm.pause_generation(mode="keep", clear_cache=True)
        try:
            if self._adapter:
                await self._replace_adapter(self._adapter, version)
            else:
                await self._reload(version)
        except Exception:
            if not self._asleep:
                await self._llm.pause_generation(mode="abort")
            raise
        if not self._asleep:
            await self._llm.resume_generation()

    async def _reload(self, version: int) -> None:
        await self._llm.start_weight_update()
        with _worker_errors():
            await self._llm.update_weights(WeightTransferUpdateRequest({"version": version}))
        await self._llm.finish_weight_update(str(version))

    async def _replace_adapter(self, receiver: AdapterReceiver, version: int) -> None:
        await asyncio.to_thread(receiver.receive, version)
        # Running samples refer to the adapter by its id, so the new one keeps that id.
        await self._llm.engine_core.remove_lora_async(receiver.request.lora_int_id)
        await self._llm.engine_core.add_lora_async(receiver.request)
        await self._llm.update_weight_version(str(version))

    async def sleep(self) -> None:
        if "weights" not in self._asleep:
            await self._llm.sleep(level=1)
            self._asleep = ["weights", "kv_cache"]

    async def _wake(self, *parts: str) -> None:
        async with self._waking:
            if tags := [part for part in parts if part in self._asleep]:
                await self._llm.wake_up(tags)
                self._asleep = [part for part in self._asleep if part not in tags]

    def close(self) -> None:
        if self._adapter:
            self._adapter.leave_route()
        self._llm.shutdown()
        self._failures.close()


@contextlib.contextmanager
def _worker_errors() -> Iterator[None]:
    """Restores a `DamagedError`, since only an exception's text comes back from vLLM's worker."""
    try:
        yield
    except Exception as error:
        if REFUSED in str(error):
            raise DamagedError(str(error)[str(error).index(REFUSED) :]) from error
        raise
