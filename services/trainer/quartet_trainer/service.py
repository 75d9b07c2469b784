"""TrainerService's handlers, on rank 0. A request is checked here before any rank acts on it."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

from quartet.batch import Batch, byte_chunks
from quartet.errors import DamagedError, InputError, summary
from quartet.functions import Registry
from quartet.models.device import DTYPES, dtype_for
from quartet.rpc.info import check_under_root
from quartet.rpc.process import exit_now
from quartet.rpc.rendezvous import Rendezvous
from quartet.rpc.streams import check_temperature, read_batch
from quartet.rpc.worker import Worker
from quartet.telemetry.activity import activity
from quartet.telemetry.spans import note
from quartet.v1 import trainer_pb2 as pb
from quartet.v1 import trainer_pb2_grpc, types_pb2
from quartet.weights.route import check_route
from quartet_trainer.engine import zero_stage
from quartet_trainer.export import export
from quartet_trainer.losses import check_step
from quartet_trainer.rank_info import RankInfo
from quartet_trainer.rank_worker import RankWorker
from quartet_trainer.ranks import Command, Ranks
from quartet_trainer.trainer import Trainer

log = logging.getLogger(__name__)


def _check_load(request: pb.TrainerServiceLoadRequest, ranks: Ranks) -> None:
    adam, outputs = request.optimizer, request.outputs
    if not pb.HEAD_POLICY <= request.head <= pb.HEAD_STEPS or request.zero_stage > 3:
        raise InputError("the request needs a head, and a ZeRO stage from 0 to 3")
    if request.offload == pb.OFFLOAD_ALL and zero_stage(request, ranks) != 3:
        raise InputError("only ZeRO-3 can offload the weights")
    if request.head == pb.HEAD_REWARD and not 0 < len(set(outputs)) == len(outputs):
        raise InputError("a reward model needs outputs with distinct names")
    decays = adam.beta1, adam.beta2, adam.muon_momentum, adam.ema_decay
    sizes = adam.weight_decay, adam.max_grad_norm, request.router_coef
    in_range = all(0 <= d < 1 for d in decays) and all(0 <= size < math.inf for size in sizes)
    if not (in_range and adam.epsilon > 0):
        raise InputError("the optimizer's settings are out of range")


def _check_batch(batch: Batch, spec: pb.ForwardBackwardSpec, trainer: Trainer) -> None:
    trainer.network.decoder.check(batch)
    check_step(spec.step, batch, trainer.request.head, trainer.outputs)
    trainer.update.check_batch(spec)


class TrainerService(trainer_pb2_grpc.TrainerServiceServicer):
    def __init__(
        self, root: Path, functions: Registry, rendezvous: Rendezvous, max_batch_mib: int
    ) -> None:
        self._root = root
        self._functions = functions
        self._rendezvous = rendezvous
        self._max_batch_mib = max_batch_mib
        self._worker = Worker()
        self.devices: list[types_pb2.Device] = []
        self._loop = asyncio.get_running_loop()

    async def join_ranks(self, rank_info: RankInfo) -> None:
        """Joins the other ranks. It must be called before any handler."""
        # A thread has its own current GPU, so the ranks are joined on the one that will use them.
        self._ranks = await self._worker.run(Ranks, rank_info)
        self._rank_worker = RankWorker(self._ranks, self._functions, self._rendezvous)
        self.devices += self._ranks.devices

    async def _run(self, command: Command, check: Callable[[Trainer], object] | None = None) -> Any:
        """Runs a command on all ranks, once the loaded model has passed `check`, if given."""

        def run() -> object:
            if check is not None:
                check(self._rank_worker.trainer)
            self._ranks.send_command(command)
            try:
                return self._rank_worker.execute(command)
            except (InputError, DamagedError):
                raise
            except Exception as error:
                self._abandon(error)
                raise

        return await self._worker.run(run)

    def _abandon(self, error: Exception) -> None:
        """Drops the model, since a fault may leave gradients partial and other ranks waiting."""
        if self._ranks.size == 1:
            self._rank_worker.unload()
            return
        log.critical("rank 0 failed: %s", summary(error))
        # The delay lets the caller get its reply.
        self._loop.call_soon_threadsafe(self._loop.call_later, 1, exit_now, 1)

    async def unload(self) -> None:
        self._rendezvous.reset()
        await self._run(Command(None))

    async def Load(
        self, request: pb.TrainerServiceLoadRequest, context: object
    ) -> pb.TrainerServiceLoadResponse:
        _check_load(request, self._ranks)
        self._rendezvous.reset()
        await self._run(Command(request))
        trainer = self._rank_worker.trainer
        dtype = dtype_for(request.model.precision, self._ranks.device)
        return pb.TrainerServiceLoadResponse(
            devices=self._ranks.devices,
            rendezvous_token=self._rendezvous.token,
            zero_stage=trainer.engine.stage,
            precision=next(precision for precision in DTYPES if DTYPES[precision] == dtype),
            padding_reason=trainer.network.decoder.padding_reason,
        )

    async def Step(
        self, request_iterator: AsyncIterator[pb.StepRequest], context: object
    ) -> pb.StepResponse:
        spec, batch = await read_batch(request_iterator, self._max_batch_mib)
        check = partial(_check_batch, batch, pb.ForwardBackwardSpec(step=spec))
        note(update=spec.update)
        response: pb.StepResponse = await self._run(Command(spec, batch), check)
        return response

    async def ForwardBackward(
        self, request_iterator: AsyncIterator[pb.ForwardBackwardRequest], context: object
    ) -> pb.ForwardBackwardResponse:
        spec, batch = await read_batch(request_iterator, self._max_batch_mib)
        check = partial(_check_batch, batch, spec)
        note(update=spec.step.update)
        response: pb.ForwardBackwardResponse = await self._run(Command(spec, batch), check)
        return response

    async def OptimStep(
        self, request: pb.OptimStepRequest, context: object
    ) -> pb.OptimStepResponse:
        note(update=request.update)
        response: pb.OptimStepResponse = await self._run(
            Command(request), lambda trainer: trainer.update.check_optim_step(request)
        )
        return response

    async def Forward(
        self, request_iterator: AsyncIterator[pb.ForwardRequest], context: object
    ) -> AsyncIterator[pb.ForwardResponse]:
        spec, batch = await read_batch(request_iterator, self._max_batch_mib)

        def check(trainer: Trainer) -> None:
            trainer.network.decoder.check(batch)
            if trainer.request.head == pb.HEAD_POLICY:
                check_temperature(spec.temperature)

        for data in byte_chunks(await self._run(Command(spec, batch), check)):
            yield pb.ForwardResponse(data=data)

    async def Save(self, request: pb.SaveRequest, context: object) -> pb.SaveResponse:
        await self._run(Command(request), lambda _: check_under_root(request.path, self._root))
        if not request.background:
            await self.FinishSave(pb.FinishSaveRequest(), context)
        return pb.SaveResponse()

    async def FinishSave(
        self, request: pb.FinishSaveRequest, context: object
    ) -> pb.FinishSaveResponse:
        await asyncio.shield(asyncio.wrap_future(self._rank_worker.saving))
        return pb.FinishSaveResponse()

    async def Restore(self, request: pb.RestoreRequest, context: object) -> pb.RestoreResponse:
        await self._run(Command(request), lambda _: check_under_root(request.path, self._root))
        return pb.RestoreResponse(update=self._rank_worker.trainer.update.number - 1)

    async def Export(self, request: pb.ExportRequest, context: object) -> pb.ExportResponse:
        check_under_root(request.path, self._root)
        check_under_root(request.state_path, self._root)
        await self._worker.run(export, request, self._ranks.device)
        return pb.ExportResponse()

    async def Sleep(
        self, request: pb.TrainerServiceSleepRequest, context: object
    ) -> pb.TrainerServiceSleepResponse:
        freed = await self._run(Command(request), lambda _: None)
        return pb.TrainerServiceSleepResponse(freed=freed)

    async def OpenRoutes(
        self, request: pb.OpenRoutesRequest, context: object
    ) -> pb.OpenRoutesResponse:
        def check(trainer: Trainer) -> None:
            for route in request.routes:
                check_route(route)
                if route.sender_rank >= self._ranks.size:
                    raise InputError(f"there is no rank {route.sender_rank}")

        # This does not wait for the worker thread, which a stuck transfer would never free.
        self._rendezvous.replace_routes([route.id for route in request.routes])
        await self._run(Command(request), check)
        return pb.OpenRoutesResponse()

    async def Publish(self, request: pb.PublishRequest, context: object) -> pb.PublishResponse:
        await self._run(Command(request), lambda _: None)
        activity.hold_version(request.policy_version)
        return pb.PublishResponse()
