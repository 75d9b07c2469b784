"""A trainer: the run's own model's, or the critic's."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quartet.batch import Batch, Floats
from quartet.client.colocation import PhaseGuard
from quartet.pretrained import load_config
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import trainer_pb2 as pb
from quartet.v1 import types_pb2
from quartet.v1.trainer_pb2_grpc import TrainerServiceStub
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.cluster.requests import policy_spec, unless_auto
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.memory import TrainerLayout
from quartet_coordinator.sizing.shape import Shape


async def load_request(
    peer: Peer, config: Config, outputs: Sequence[str]
) -> pb.TrainerServiceLoadRequest:
    """Without the ranks' layout."""
    train, policy = config.train, peer.role != "critic"
    method = ALGORITHMS[config.algorithm].objective
    name = config.model.name if policy else config.model.critic or config.model.name
    return pb.TrainerServiceLoadRequest(
        model=await policy_spec(peer, name, config),
        head=(method.head if method else pb.HEAD_POLICY) if policy else pb.HEAD_VALUE,
        outputs=outputs,
        shared_folder=str(Path(config.run.dir, "logs")),
        seed=config.run.seed % 2**63,
        optimizer=pb.OptimizerSpec(
            beta1=train.adam_beta1,
            beta2=train.adam_beta2,
            epsilon=train.adam_epsilon,
            weight_decay=train.weight_decay,
            max_grad_norm=train.max_grad_norm,
            muon_momentum=train.muon_momentum if train.optimizer == "muon" else 0,
            ema_decay=(train.ema_decay or 0) if policy else 0,
        ),
        activation_checkpointing=unless_auto(train.activation_checkpointing),
        freeze_vision=config.model.freeze_vision,
        tensor_parallel=train.tensor_parallel,
        sequence_parallel=train.sequence_parallel,
        router_coef=train.router_coef if Shape.of(load_config(name)).experts else 0,
    )


class TrainerClient:
    def __init__(
        self,
        peer: Peer,
        request: pb.TrainerServiceLoadRequest,
        turn: PhaseGuard = contextlib.nullcontext,
    ) -> None:
        self.peer, self.request, self._turn = peer, request, turn
        self.loaded = pb.TrainerServiceLoadResponse()
        self.untouched = True  # it holds the model as it was loaded
        self._stub = TrainerServiceStub(peer.channel)
        self.updates = 0  # made so far, skipped ones included

    def lay_out(self, layout: TrainerLayout) -> None:
        offload = layout.offload.replace("none", "unspecified")
        self.request.offload = pb.Offload.Value(f"OFFLOAD_{offload.upper()}")
        self.request.zero_stage = layout.zero_stage
        self.request.micro_batch_tokens = layout.micro_batch_tokens
        self.request.kept_layers = layout.kept_layers

    async def _call(self, method: str, request: object) -> Any:
        with self.peer.errors(users_input=method == "Load"):
            return await getattr(self._stub, method)(request, metadata=self.peer.metadata)

    async def load(self) -> None:
        """In the caller's turn."""
        self.loaded = await self._call("Load", self.request)
        self.updates, self.untouched = 0, True

    async def step(
        self, batch: Iterable[Batch], loss: pb.StepSpec, learning_rate: float | None
    ) -> pb.StepResponse:
        """Without a learning rate, it only measures."""
        spec = pb.StepSpec(
            update=self.updates + 1,
            learning_rate=learning_rate or 0,
            measure_only=learning_rate is None,
        )
        spec.MergeFrom(loss)
        requests = batch_requests(pb.StepRequest, spec, batch)
        self.untouched = False
        # Never tried again: a trainer that is lost goes back to a checkpoint.
        async with self._turn():
            response: pb.StepResponse = await self._call("Step", requests)
        self.updates += not (spec.measure_only or response.withheld)
        return response

    async def forward(
        self, batch: Iterable[Batch], temperature: float, *, without_adapter: bool = False
    ) -> Floats:
        spec = pb.ForwardSpec(temperature=temperature, without_adapter=without_adapter)
        requests = batch_requests(pb.ForwardRequest, spec, batch)
        async with self._turn():
            with self.peer.errors():
                call = self._stub.Forward(requests, metadata=self.peer.metadata)
                return np.frombuffer(b"".join([response.data async for response in call]), "<f4")

    async def save(self, folder: Path, *, background: bool) -> None:
        async with self._turn():
            await self._call("Save", pb.SaveRequest(path=str(folder), background=background))

    async def finish_save(self) -> None:
        await self._call("FinishSave", pb.FinishSaveRequest())

    async def restore(self, folder: Path) -> None:
        self.untouched = False
        async with self._turn():
            self.updates = (await self._call("Restore", pb.RestoreRequest(path=str(folder)))).update

    async def export(
        self, state: Path, folder: Path, encoder: Encoder, offsets: Sequence[float]
    ) -> None:
        data, template = encoder.config.data, None
        if data.chat is False and self.request.head != pb.HEAD_POLICY:
            # A scorer would use it, and the model has not been trained in it.
            template = ""
        elif data.chat_template:
            template = str(encoder.tokenizer.chat_template)
        request = pb.ExportRequest(
            path=str(folder),
            state_path=str(state),
            loaded=self.request,
            adapter_only=encoder.config.model.save == "adapter",
            without_opening=not data.opening_tokens,
            reward_offsets=offsets,
            step_separator=data.step_separator,
            chat_template=template,
            stop_token_ids=list(encoder.stop_texts),
        )
        await self._call("Export", request)

    async def sleep(self, *, keep_weights: bool) -> None:
        await self._call("Sleep", pb.TrainerServiceSleepRequest(keep_weights=keep_weights))

    async def open_routes(self, routes: Sequence[types_pb2.Route]) -> None:
        await self._call("OpenRoutes", pb.OpenRoutesRequest(routes=routes))

    async def publish(self, version: int) -> None:
        await self._call("Publish", pb.PublishRequest(policy_version=version))
