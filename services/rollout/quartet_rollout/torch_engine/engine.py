"""The `torch` engine: feeds the batcher from the event loop, and steps it on a worker thread."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Sequence
from typing import Self

import torch

from quartet.errors import StateError
from quartet.models.adapters import synced_weights
from quartet.models.device import describe, local_device
from quartet.models.policy import Policy
from quartet.models.sleep import Parked
from quartet.rpc.worker import Worker
from quartet.v1 import rollout_pb2
from quartet.weights.route import WeightReceiver
from quartet_rollout.engine import Group, Response, Sampling
from quartet_rollout.torch_engine.batcher import Batcher
from quartet_rollout.torch_engine.sequences import SequenceGroup

_CPU_CACHE_BYTES = 2 << 30
# The rest of the replica's GPU memory is for activations and logits.
_GPU_CACHE_SHARE = 0.75

# A policy and its frozen models take turns on one thread, so that none loads, steps, takes weights
# or goes to sleep while another captures a CUDA graph.
_worker = Worker()


class TorchEngine:
    def __init__(self, request: rollout_pb2.RolloutServiceLoadRequest) -> None:
        self._device = local_device()
        self._policy = Policy.load(request.model, self._device).freeze()
        self._batcher = Batcher(self._policy, self._cache_bytes(request.gpu_memory_fraction))
        self._update_failed = False
        self._parked = Parked()
        self.devices = [describe(self._device)]
        self._receiver: WeightReceiver | None = None
        self._ids = itertools.count()
        self._outboxes: dict[int, asyncio.Queue[list[Response] | Exception]] = {}
        self._arrived: list[SequenceGroup] = []
        self._abandoned: set[int] = set()
        self._stepping: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, request: rollout_pb2.RolloutServiceLoadRequest) -> Self:
        return await _worker.run(cls, request)

    def _cache_bytes(self, fraction: float) -> int:
        if self._device.type == "cpu":
            return _CPU_CACHE_BYTES
        share = torch.cuda.get_device_properties(self._device).total_memory * fraction
        return int((share - self._policy.model.get_memory_footprint()) * _GPU_CACHE_SHARE)

    async def generate(
        self, groups: Sequence[Group], sampling: Sampling
    ) -> AsyncGenerator[list[Response], None]:
        if vision_inputs := self._policy.decoder.vision_inputs:
            for group in groups:
                await asyncio.to_thread(vision_inputs.check_prompt, group.prompt, group.images)
        request = next(self._ids)
        outbox = self._outboxes[request] = asyncio.Queue()
        for position, group in enumerate(groups):
            self._arrived += SequenceGroup.split(request, position, group, sampling)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        remaining = sum(len(group.seeds) for group in groups)
        try:
            while remaining:
                responses = await outbox.get()
                if isinstance(responses, Exception):
                    raise responses
                remaining -= len(responses)
                yield responses
        finally:
            del self._outboxes[request]
            if remaining:
                self._abandoned.add(request)

    async def _step_until_idle(self) -> None:
        while self._arrived or self._batcher.busy:
            arrived, abandoned = self._arrived, self._abandoned
            self._arrived, self._abandoned = [], set()
            running = set(self._outboxes)
            try:
                ended = await _worker.run(self._step, arrived, abandoned)
            except Exception as error:
                for request in running & self._outboxes.keys():
                    self._outboxes[request].put_nowait(error)
                continue
            for request, pairs in itertools.groupby(ended, lambda pair: pair[0]):
                if request in self._outboxes:
                    self._outboxes[request].put_nowait([response for _, response in pairs])

    def _step(
        self, arrived: list[SequenceGroup], abandoned: set[int]
    ) -> list[tuple[int, Response]]:
        try:
            if arrived:
                self._parked.restore()
            self._batcher.add(arrived)
            if abandoned:
                self._batcher.drop(abandoned)
            if self._update_failed and self._batcher.busy:
                raise StateError("an update of the weights failed while it was sampling")
            return self._batcher.step() if self._batcher.busy else []
        except Exception:
            # Every request in the batch fails, and the cache may be half written.
            self._batcher.drop_cache()
            raise

    async def join_route(self, workers: Sequence[rollout_pb2.Membership]) -> None:
        await _worker.run(self.close)
        route, index = workers[0].route, workers[0].index
        self._receiver = await _worker.run(WeightReceiver, route, index, self._device)
        self._receiver.manifest.check_fits(synced_weights(self._policy.model))

    async def receive_weights(self, version: int) -> None:
        await _worker.run(self._update, version)

    def _update(self, version: int) -> None:
        """Receives the weights. It runs on the worker thread, and so between two steps."""
        assert self._receiver is not None
        self._parked.restore()
        self._update_failed = True
        self._receiver.receive_into(synced_weights(self._policy.model), version)
        self._batcher.restart(version)
        self._update_failed = False

    async def sleep(self) -> None:
        await _worker.run(self._batcher.drop_cache)
        await _worker.run(self._parked.add, self._policy.parameters(), self._device)

    def close(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.close()
