"""A command's live objects: its session, and the scorers and chat models that run on it."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import cached_property, partial

from quartet.client.session import Session
from quartet.concurrency import together
from quartet.rewards.inputs import ALL_INPUTS
from quartet.v1 import rollout_pb2, trainer_pb2, types_pb2
from quartet_coordinator.chat.models import LocalModel, RemoteModel, frozen_model
from quartet_coordinator.cluster.cluster import Cluster, start_cluster
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.runtime.loader import Loader
from quartet_coordinator.scoring.grpc import CustomBackend, ScorerBackend
from quartet_coordinator.scoring.in_caller import CallerBackend
from quartet_coordinator.scoring.judge import JudgeBackend
from quartet_coordinator.scoring.needs import ScoredData, ScorerNeeds
from quartet_coordinator.scoring.scorers import (
    PooledBackend,
    ReconnectingBackend,
    Scorers,
    custom_backend,
)
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.workload import Workload
from quartet_coordinator.storage.folder import RunFolder


class Services:
    def __init__(
        self, config: Config, cluster: Cluster, loader: Loader, encoder: Encoder | None
    ) -> None:
        self._config, self._loader, self._encoder = config, loader, encoder
        self.cluster, self.session = cluster, Session(cluster, loader)
        self.frozen = {f.name: frozen_model(f, config, self.session.sampler) for f in config.frozen}
        self._custom: list[CustomBackend] = []
        self._callables: dict[str, CallerBackend] = {}
        self._needs = needs = ScorerNeeds(encoder)
        backends = {reward: self._backend(reward) for reward in config.rewards}
        stop_texts = encoder.stop_texts if encoder else {}
        self.scorers = Scorers(backends, stop_texts, needs)
        # Evaluations also run the scorers that are only watched, with a weight of 0.
        watched = {
            r.model_copy(update={"weight": 0.0}): self._backend(r) for r in config.eval.rewards
        }
        self.eval_scorers = Scorers(backends | watched, stop_texts, needs)

    def _backend(self, reward: RewardConfig) -> ScorerBackend:
        if reward.judge:
            return JudgeBackend(reward, self.frozen[reward.judge])
        if reward.is_custom:
            self._custom.append(custom_backend(reward))
            return ReconnectingBackend(self._custom[-1], self._config.services.patience)
        if reward.function and not reward.needs_reward_service:
            self._callables[reward.title] = backend = CallerBackend(reward.function, reward.timeout)
            return backend
        load = partial(self._loader.load_scorer, reward, self._needs)
        return PooledBackend(self.session.scorer_pool(load, has_model=bool(reward.model)))

    @cached_property
    def policy(self) -> LocalModel:
        """This is the policy as a chat model, for environments and benchmarks."""
        assert self._encoder is not None
        template = self._config.environment.response_template
        return LocalModel(
            self._encoder, self.session.sampler, self._loader.max_length, response_template=template
        )

    async def load(self, data: ScoredData | None = None, *, lazy_reference: bool = False) -> None:
        """A function that `data` does not suit is refused before any model loads."""
        self._needs.data = data
        for title, backend in self._callables.items():
            self._needs.add(title, backend.description["inputs"], backend.description["columns"])
        for reward in self._config.scorers:
            if reward.is_custom:
                self._needs.add(reward.title, ALL_INPUTS if reward.address else ["row"])
        await together(backend.connect(self._config.services.wait) for backend in self._custom)
        await self.session.open(lazy_reference=lazy_reference)

    async def aclose(self) -> None:
        remote = [model for model in self.frozen.values() if isinstance(model, RemoteModel)]
        await together([*(m.close() for m in remote), *(b.close() for b in self._custom)])

    def describe(self) -> list[str]:
        """Returns the lines that say how the models run."""
        trainer = self.session.trainers["trainer"]
        loaded, request, ranks = trainer.loaded, trainer.request, len(trainer.loaded.devices)
        facts = [
            f"DeepSpeed ZeRO-{loaded.zero_stage}",
            "1 rank" if ranks == 1 else f"{ranks} ranks",
            _word(types_pb2.Precision.Name(loaded.precision)),
            f"padded ({loaded.padding_reason})" if loaded.padding_reason else "packed",
        ]
        if request.offload:
            facts.append(f"offload of {_word(trainer_pb2.Offload.Name(request.offload))}")
        if request.model.HasField("adapter"):
            facts.append("QLoRA" if request.model.four_bit else "LoRA")
        if self._loader.sleeps:
            facts.append("in turns with sampling")
        line = f"trainer  {', '.join(facts)}"
        if "rollout" not in self._loader.roles:
            return [line]
        engines = {
            _word(rollout_pb2.Engine.Name(replica.loaded.engine))
            + (f" ({replica.loaded.engine_reason})" if replica.loaded.engine_reason else "")
            for replica in self.session.sampler.pool.members.values()
        }
        routes = {_word(types_pb2.Transport.Name(r.transport)) for r in self.session.weights.routes}
        engine, route = ", ".join(sorted(engines)), ", ".join(sorted(routes))
        return [f"engine   {engine}", line, f"weights  {route}"]


def _word(enum_name: str) -> str:
    return enum_name.partition("_")[2].lower()


@contextlib.asynccontextmanager
async def start_services(
    workload: Workload,
    placements: Sequence[Placement],
    folder: RunFolder,
    encoder: Encoder | None = None,
    max_length: int = 0,
    outputs: Sequence[str] = (),
) -> AsyncIterator[Services]:
    """Starts or joins the services, and leases them. They are empty until `Services.load`.

    `max_length` bounds a prompt with its response, and `outputs` names a reward model's heads.
    """
    async with start_cluster(workload, placements, folder) as cluster:
        loader = Loader(workload, cluster, max_length, outputs)
        services = Services(workload.config, cluster, loader, encoder)
        async with contextlib.aclosing(services):
            yield services
