"""What every rank does for each command."""

import contextlib
import gc
from collections.abc import Iterable
from concurrent import futures
from pathlib import Path

import torch

from quartet.errors import DamagedError, QuartetError, StateError, summary
from quartet.functions import Registry
from quartet.rpc.rendezvous import Rendezvous
from quartet.v1 import trainer_pb2 as pb
from quartet.v1.types_pb2 import Route
from quartet.weights.route import WeightSender, send
from quartet_trainer import storage
from quartet_trainer.ranks import Command, Ranks
from quartet_trainer.trainer import Trainer


class RankWorker:
    def __init__(self, ranks: Ranks, functions: Registry, rendezvous: Rendezvous | None) -> None:
        self._rendezvous = rendezvous
        self._functions = functions
        self._ranks = ranks
        self._trainer: Trainer | None = None
        self._senders: list[WeightSender] = []
        self.saving: futures.Future[None] = futures.Future()  # the last save
        self.saving.set_result(None)

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise StateError("no model is loaded")
        return self._trainer

    def execute(self, command: Command) -> object:
        request = command.request
        stays_asleep = isinstance(request, pb.TrainerServiceSleepRequest | pb.OpenRoutesRequest)
        if self._trainer and not stays_asleep:
            self._trainer.engine.wake(weights_only=isinstance(request, pb.PublishRequest))
        match request, command.batch:
            case pb.StepSpec() as spec, batch if batch:
                return self.trainer.step(batch, spec)
            case pb.ForwardBackwardSpec() as request, batch if batch:
                return self.trainer.forward_backward(batch, request)
            case pb.OptimStepRequest(learning_rate=rate, gradient_scale=scale), _:
                return self.trainer.optim_step(rate, scale or 1)
            case pb.ForwardSpec(temperature=temperature, without_adapter=off), batch if batch:
                with self.trainer.start.active() if off else contextlib.nullcontext():
                    return self.trainer.forward(batch, temperature)
            case pb.PublishRequest(policy_version=version), _:
                trainer = self.trainer
                with self._ranks.sharing_errors():
                    send(self._senders, trainer.manifest, trainer.gathered_buckets(), version)
            case pb.OpenRoutesRequest(routes=routes), _:
                with self._ranks.sharing_errors():
                    self._open_routes(routes)
            case pb.SaveRequest(path=path, background=background), _:
                futures.wait([self.saving])
                self.saving = storage.save(self.trainer, Path(path), background=background)
            case pb.RestoreRequest(path=path), _:
                storage.restore(self.trainer, Path(path))
            case pb.TrainerServiceSleepRequest(keep_weights=keep), _:
                return self.trainer.engine.sleep(self.trainer.weights.values(), keep_weights=keep)
            case _:
                self.unload()
                if isinstance(request, pb.TrainerServiceLoadRequest):
                    self._trainer = Trainer(request, self._ranks, self._functions)
        return None

    def _open_routes(self, routes: Iterable[Route]) -> None:
        self._close_routes()
        manifest, ranks = self.trainer.manifest, self._ranks
        try:
            for route in filter(lambda route: route.sender_rank == ranks.rank, routes):
                self._senders.append(WeightSender(route, manifest, ranks.device, self._rendezvous))
        except (QuartetError, OSError, RuntimeError) as error:
            raise DamagedError(f"a route for weights did not open: {summary(error)}") from error

    def _close_routes(self) -> None:
        while self._senders:
            self._senders.pop().close()

    def unload(self) -> None:
        # The save must end first, since the next run may clear its folder.
        futures.wait([self.saving])
        self._close_routes()
        if self._trainer is not None:
            self._trainer.engine.close()
            self._trainer = None
            gc.collect()
            torch.cuda.empty_cache()
