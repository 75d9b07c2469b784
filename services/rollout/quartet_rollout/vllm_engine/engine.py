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
from quartet.v1 import rollout_pb2, types_pb2
from quartet.weights.manifest import REFUSED
from quartet_rollout.engine import Group, Response, Sampling, Truncation
from quartet_rollout.vllm_engine import adapter
from quartet_rollout.vllm_engine.adapter import AdapterInbox
from quartet_rollout.vllm_engine.arguments import USAGE, engine_config, model_of, workers_of
from quartet_rollout.vllm_engine.failures import Failures


def obstacle(spec: types_pb2.ModelSpec, device: torch.device) -> str:
    """What this machine's vLLM lacks for a model that it otherwise serves, if anything."""
    if current_platform.device_type != device.type:
        return f"the installed vLLM has no {device.type.upper()} kernels"
    if spec.sees and device.type == "cpu" and ModelConfig(**model_of(spec.name)).is_mm_prefix_lm:
        return "on a CPU, vLLM would not let an image's tokens see each other"
    return ""


class VllmEngine:
    def __init__(self, request: rollout_pb2.RolloutServiceLoadRequest) -> None:
        device = local_device()
        config, workers = engine_config(request, device), workers_of(request)
        self._inbox = AdapterInbox(request.model) if request.model.HasField("adapter") else None
        places = [torch.device(device.type, worker) for worker in range(workers)]
        self.devices = list(map(describe, [adapter.DEVICE] if self._inbox else places))
        self._model = request.model
        if request.model.sees:
            Processor(request.model.name).default_to_pillow()
        self._truncation = Truncation.of(request)
        self._ids = itertools.count()
        self._asleep: list[str] = []  # in vLLM's words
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
        await self._wake("weights", "kv_cache")
        shown = await asyncio.to_thread(lambda: [open_images(group.images) for group in groups])
        ended: asyncio.Queue[asyncio.Task[Response]] = asyncio.Queue()
        tasks = [
            asyncio.create_task(self._sample(position, index, group, shown[position], sampling))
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
        prompt: Any = tokens_input(group.prompt.tolist())
        if images:
            prompt = {"prompt_token_ids": group.marked_ids, "multi_modal_data": {"image": images}}
        stream = self._llm.generate(
            prompt,
            parameters,
            str(next(self._ids)),
            lora_request=self._inbox and self._inbox.request,
        )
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
        kept = output.sampling_mask.token_ids if self._truncation else ()
        ids = np.array(output.token_ids, "<i4")
        return Response(position, index, ids, logprobs, versions, kept, prefilled)

    async def join_route(self, workers: Sequence[rollout_pb2.Membership]) -> None:
        if self._inbox:
            await asyncio.to_thread(self._inbox.join_route, workers[0])
            return
        model, *members = map(json_format.MessageToJson, [self._model, *workers])
        places = {"model": model, "workers": members}
        with _worker_errors():
            await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(places))

    async def receive_weights(self, version: int) -> None:
        await self._wake("weights")
        if not self._asleep:
            # The pause drops the prefix cache, and running samples are computed again on resuming.
            await self._llm.pause_generation(mode="keep", clear_cache=True)
        try:
            await (
                self._replace_adapter(self._inbox, version)
                if self._inbox
                else self._reload(version)
            )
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

    async def _replace_adapter(self, inbox: AdapterInbox, version: int) -> None:
        await asyncio.to_thread(inbox.receive, version)
        # Running samples name it by its number, so it keeps that.
        await self._llm.engine_core.remove_lora_async(inbox.request.lora_int_id)
        await self._llm.engine_core.add_lora_async(inbox.request)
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
        if self._inbox:
            self._inbox.leave_route()
        self._llm.shutdown()
        self._failures.close()


@contextlib.contextmanager
def _worker_errors() -> Iterator[None]:
    """Only an exception's text comes back from vLLM's worker, so its type is found from that."""
    try:
        yield
    except Exception as error:
        if REFUSED in str(error):
            raise DamagedError(str(error)[str(error).index(REFUSED) :]) from error
        raise
