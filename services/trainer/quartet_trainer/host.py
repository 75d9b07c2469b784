"""What every rank does for each command."""

import gc
from collections.abc import Iterable
from pathlib import Path

import torch

from quartet.batch import Floats
from quartet.errors import DamagedError, QuartetError, StateError, summary
from quartet.functions import Registry
from quartet.rpc.rendezvous import Rendezvous
from quartet.v1 import trainer_pb2 as pb
from quartet.v1.types_pb2 import Route
from quartet.weights.link import Link
from quartet.weights.route import open_route, send
from quartet_trainer import storage
from quartet_trainer.export import export
from quartet_trainer.ranks import Command, Ranks
from quartet_trainer.trainer import Trainer


class Host:
    def __init__(self, ranks: Ranks, functions: Registry, rendezvous: Rendezvous | None) -> None:
        self._rendezvous = rendezvous
        self._functions = functions
        self._ranks = ranks
        self._trainer: Trainer | None = None
        self._links: list[Link] = []

    @property
    def trainer(self) -> Trainer:
        if self._trainer is None:
            raise StateError("no model is loaded")
        return self._trainer

    def execute(self, command: Command) -> pb.StepResponse | Floats | None:
        request = command.request
        match request, command.batch:
            case pb.StepSpec() as spec, batch if batch:
                return self.trainer.step(batch, spec)
            case pb.ForwardSpec(temperature=temperature), batch if batch:
                return self.trainer.forward(batch, temperature)
            case pb.PublishRequest(policy_version=version), _:
                with self._ranks.agreeing():
                    send(
                        self._links, self.trainer.manifest, self.trainer.gathered_buckets(), version
                    )
            case pb.OpenRoutesRequest(routes=routes), _:
                with self._ranks.agreeing():
                    self._open_routes(routes)
            case pb.SaveRequest(path=path), _:
                storage.save(self.trainer, Path(path))
            case pb.RestoreRequest(path=path), _:
                storage.restore(self.trainer, Path(path))
            case pb.ExportRequest() as wanted, _:
                export(self.trainer, wanted)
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
                self._links.append(open_route(route, manifest, ranks.device, self._rendezvous))
        except (QuartetError, OSError, RuntimeError) as error:
            raise DamagedError(f"a route for weights did not open: {summary(error)}") from error

    def _close_routes(self) -> None:
        while self._links:
            self._links.pop().close()

    def unload(self) -> None:
        self._close_routes()
        if self._trainer is not None:
            self._trainer.engine.close()
            self._trainer = None
            gc.collect()
            torch.cuda.empty_cache()
