"""The client of one trainer: the policy's or the critic's."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quartet.batch import Batch, Floats
from quartet.client.colocation import PhaseGuard
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import trainer_pb2 as pb
from quartet.v1 import types_pb2
from quartet.v1.trainer_pb2_grpc import TrainerServiceStub


class TrainerClient:
    """It never repeats a call: a lost trainer has to go back to a checkpoint."""

    def __init__(
        self,
        peer: Peer,
        request: pb.TrainerServiceLoadRequest,
        guard: PhaseGuard = contextlib.nullcontext,
    ) -> None:
        self.peer, self.request, self._guard = peer, request, guard
        self._stub = TrainerServiceStub(peer.channel)
        self.loaded = pb.TrainerServiceLoadResponse()
        self.untouched = True  # whether it still holds the model as it was loaded
        self.updates = 0  # made so far, including skipped ones
        self._batches = 0  # whose gradients wait for the next update

    async def _call(self, method: str, request: object) -> Any:
        with self.peer.errors(users_input=method == "Load"):
            return await getattr(self._stub, method)(request, metadata=self.peer.metadata)

    async def load(self) -> None:
        """The caller holds the phase guard."""
        self.loaded = await self._call("Load", self.request)
        self.updates, self._batches, self.untouched = 0, 0, True

    async def forward_backward(
        self, batch: Iterable[Batch], loss: pb.StepSpec, *, last: bool = False
    ) -> pb.ForwardBackwardResponse:
        """Adds the batch's gradient to the next update's. `last` promises that no batch follows."""
        spec = pb.ForwardBackwardSpec(step=loss, index=self._batches, last=last)
        spec.step.update, self.untouched = self.updates + 1, False
        requests = batch_requests(pb.ForwardBackwardRequest, spec, batch)
        async with self._guard():
            response: pb.ForwardBackwardResponse = await self._call("ForwardBackward", requests)
        if not (loss.measure_only or response.withheld):
            self._batches += 1
        return response

    async def optim_step(self, rate: float, gradient_scale: float = 1) -> pb.OptimStepResponse:
        request = pb.OptimStepRequest(
            update=self.updates + 1,
            batches=self._batches,
            learning_rate=rate,
            gradient_scale=gradient_scale,
        )
        async with self._guard():
            response: pb.OptimStepResponse = await self._call("OptimStep", request)
        self.updates, self._batches = self.updates + 1, 0
        return response

    async def forward(
        self, batch: Iterable[Batch], temperature: float, *, without_adapter: bool = False
    ) -> Floats:
        """Returns each target's log-probability, or the outputs of the model's head."""
        spec = pb.ForwardSpec(temperature=temperature, without_adapter=without_adapter)
        requests = batch_requests(pb.ForwardRequest, spec, batch)
        async with self._guard():
            with self.peer.errors():
                call = self._stub.Forward(requests, metadata=self.peer.metadata)
                return np.frombuffer(b"".join([response.data async for response in call]), "<f4")

    async def save(self, folder: Path, *, background: bool) -> None:
        async with self._guard():
            await self._call("Save", pb.SaveRequest(path=str(folder), background=background))

    async def finish_save(self) -> None:
        await self._call("FinishSave", pb.FinishSaveRequest())

    async def restore(self, folder: Path) -> None:
        self.untouched = False
        async with self._guard():
            response = await self._call("Restore", pb.RestoreRequest(path=str(folder)))
        self.updates, self._batches = response.update, 0

    async def export(self, state: Path, folder: Path, options: pb.ExportRequest) -> None:
        """Turns the saved `state` into a `folder` that transformers loads."""
        request = pb.ExportRequest(path=str(folder), state_path=str(state), loaded=self.request)
        request.MergeFrom(options)
        await self._call("Export", request)

    async def sleep(self, *, keep_weights: bool) -> None:
        await self._call("Sleep", pb.TrainerServiceSleepRequest(keep_weights=keep_weights))

    async def open_routes(self, routes: Sequence[types_pb2.Route]) -> None:
        await self._call("OpenRoutes", pb.OpenRoutesRequest(routes=routes))

    async def publish(self, version: int) -> None:
        await self._call("Publish", pb.PublishRequest(policy_version=version))
