"""A trainer: the run's own model's, or the critic's."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from quartet.batch import Batch, Floats
from quartet.rpc.peer import Peer
from quartet.rpc.streams import batch_requests
from quartet.v1 import trainer_pb2 as pb
from quartet.v1 import types_pb2
from quartet.v1.trainer_pb2_grpc import TrainerServiceStub
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.clients.specs import model_spec, unless_auto
from quartet_coordinator.config.schema import Config
from quartet_coordinator.data.tokens import Encoder


class TrainerClient:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.loaded = pb.TrainerServiceLoadResponse()
        self._stub = TrainerServiceStub(peer.channel)
        self._updates = 0

    async def load(self, config: Config, outputs: Sequence[str] = ()) -> None:
        train, policy = config.train, self.peer.role != "critic"
        method = ALGORITHMS[config.algorithm].method
        self._head = (method.head if method else pb.HEAD_POLICY) if policy else pb.HEAD_VALUE
        name = config.model.name if policy else config.model.critic or config.model.name
        request = pb.TrainerServiceLoadRequest(
            model=await model_spec(self.peer, name, config),
            head=self._head,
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
            zero_stage=unless_auto(train.zero_stage),
            micro_batch_tokens=unless_auto(train.micro_batch_tokens) or 0,
            activation_checkpointing=unless_auto(train.activation_checkpointing),
        )
        with self.peer.errors(users_input=True):
            self.loaded = await self._stub.Load(request, metadata=self.peer.metadata)
        self._updates = 0

    async def step(
        self, batch: Iterable[Batch], loss: pb.StepSpec, learning_rate: float | None
    ) -> pb.StepResponse:
        """Without a learning rate, it only measures."""
        spec = pb.StepSpec(
            update=self._updates + 1,
            learning_rate=learning_rate or 0,
            measure_only=learning_rate is None,
        )
        spec.MergeFrom(loss)
        requests = batch_requests(pb.StepRequest, spec, batch)
        with self.peer.errors():
            response: pb.StepResponse = await self._stub.Step(requests, metadata=self.peer.metadata)
        self._updates += not spec.measure_only
        return response

    async def forward(self, batch: Iterable[Batch], temperature: float) -> Floats:
        requests = batch_requests(pb.ForwardRequest, pb.ForwardSpec(temperature=temperature), batch)
        with self.peer.errors():
            call = self._stub.Forward(requests, metadata=self.peer.metadata)
            return np.frombuffer(b"".join([response.data async for response in call]), "<f4")

    async def save(self, folder: Path) -> None:
        with self.peer.errors():
            await self._stub.Save(pb.SaveRequest(path=str(folder)), metadata=self.peer.metadata)

    async def restore(self, folder: Path) -> None:
        request = pb.RestoreRequest(path=str(folder))
        with self.peer.errors():
            self._updates = (await self._stub.Restore(request, metadata=self.peer.metadata)).update

    async def export(self, folder: Path, encoder: Encoder, offsets: Sequence[float]) -> None:
        data, template = encoder.config.data, None
        if data.chat is False and self._head != pb.HEAD_POLICY:
            # A scorer would use it, and the model has not been trained in it.
            template = ""
        elif data.chat_template:
            template = str(encoder.tokenizer.chat_template)
        request = pb.ExportRequest(
            path=str(folder),
            reward_offsets=offsets,
            step_separator=data.step_separator,
            chat_template=template,
            stop_token_ids=list(encoder.stop_texts),
        )
        with self.peer.errors():
            await self._stub.Export(request, metadata=self.peer.metadata)

    async def open_routes(self, routes: Sequence[types_pb2.Route]) -> None:
        request = pb.OpenRoutesRequest(routes=routes)
        with self.peer.errors():
            await self._stub.OpenRoutes(request, metadata=self.peer.metadata)

    async def publish(self, version: int) -> None:
        request = pb.PublishRequest(policy_version=version)
        with self.peer.errors():
            await self._stub.Publish(request, metadata=self.peer.metadata)
